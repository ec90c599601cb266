"""Plans a sweep of comparisons."""
