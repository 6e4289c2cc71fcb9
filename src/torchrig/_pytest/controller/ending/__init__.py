"""The ends of sessions: each worker's, and then the controller's own."""
