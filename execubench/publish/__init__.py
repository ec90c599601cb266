"""A run as a public dataset."""
