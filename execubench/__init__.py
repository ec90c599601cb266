"""Benchmarks compiled ExecuTorch models. `execubench.api` is the way in from Python."""

import sys

__version__ = "0.3.0"

# Every entry imports this module first, and most others need POSIX signals, locks or process groups.
if sys.platform == "win32":
    sys.exit("execubench needs Linux or macOS, so on Windows run it in WSL 2, which `wsl --install` sets up.")
