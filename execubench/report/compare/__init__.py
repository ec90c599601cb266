"""A comparison's text, page and files."""
