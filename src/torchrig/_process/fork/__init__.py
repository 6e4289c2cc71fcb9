"""The one fork server, and the one owner that starts workers by it."""
