"""The one way to start, watch and end a process. It knows nothing of pytest."""
