"""Finding tensor memory that stays, and what holds it."""
