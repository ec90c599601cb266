"""The runner protocol over ExecuTorch's Python bindings."""
