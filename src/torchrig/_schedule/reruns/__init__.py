"""Runs of a test that answer a question: what is asked, and what the answers mean."""
