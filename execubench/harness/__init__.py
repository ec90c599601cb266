"""Turns one job spec into one raw folder."""
