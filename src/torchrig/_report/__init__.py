"""Text for people, made from records and never from live state."""
