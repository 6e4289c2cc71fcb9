"""The one way onto a Ray cluster."""
