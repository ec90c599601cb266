"""Prefect tasks: retries, caching and artifacts around library calls."""
