"""Generated tasks that fill the window."""
