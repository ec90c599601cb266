"""What runs on the stand-in phone in place of Android programs, over the real ExecuTorch runtime."""
