"""Compares two builds byte by byte."""
