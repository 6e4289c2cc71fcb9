"""Setting results beside a baseline's."""
