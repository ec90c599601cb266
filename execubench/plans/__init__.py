"""From a plan to a grid of jobs."""
