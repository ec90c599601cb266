"""Static plots. matplotlib is slow to import, so callers import these only when they draw."""
