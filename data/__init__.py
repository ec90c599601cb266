"""Pins and standards that ship with execubench."""
