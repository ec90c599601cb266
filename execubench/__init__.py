"""Benchmarks compiled ExecuTorch models."""

__version__ = "0.1.0"
