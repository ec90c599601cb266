"""The exporter, which runs in an ExecuTorch environment."""
