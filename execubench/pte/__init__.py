"""Reads .pte files without ExecuTorch."""
