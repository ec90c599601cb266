"""Speed and memory targets, each a ratio taken within one run."""
