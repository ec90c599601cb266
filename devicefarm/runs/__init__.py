"""Takes paid runs from their reservation to their end."""
