"""Finding, fetching and exporting model files."""
