"""Runs planned work on a local device, and says how it went."""
