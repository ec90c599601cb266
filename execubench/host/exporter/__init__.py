"""Exports a Llama-architecture checkpoint. It runs in an ExecuTorch environment, not in execubench's own."""
