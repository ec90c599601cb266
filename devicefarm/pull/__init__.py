"""Brings a run's evidence into a store."""
