"""Benchmarks compiled ExecuTorch models."""

__version__ = "0.2.0"
