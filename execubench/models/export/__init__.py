"""Exports a checkpoint to a .pte."""
