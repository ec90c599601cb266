"""The OpenAI-compatible host server. It runs in an ExecuTorch environment, not in execubench's own."""
