"""ExecuServe, the Android app that serves ExecuTorch models."""
