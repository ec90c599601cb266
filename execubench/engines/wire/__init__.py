"""The client of the runner protocol, which the built-in runner and the Python worker both speak."""
