"""A user's own questions."""
