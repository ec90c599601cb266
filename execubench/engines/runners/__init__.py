"""ExecuTorch's own example programs as engines."""
