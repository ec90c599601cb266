"""A run's HTML report: the data for the scripts in `page/`."""
