"""Two builds against each other, from the flags to the verdict. `harness/pairs.py` does the measuring."""
