"""Global state, as many libraries have."""

EVENTS = []
