"""ExecuTorch on this machine: its environments, the server and the exporter."""
