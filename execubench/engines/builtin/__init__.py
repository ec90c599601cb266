"""The built-in engine: execubench's own runner on the libraries of the official ExecuTorch wheel."""
