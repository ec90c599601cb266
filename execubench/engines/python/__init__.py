"""The Python worker as an engine."""
