"""Where raw folders and results are kept."""
