"""``program.py PROGRAM [ARG...]``: lets a program that is no Python module end with its parent, as a child does."""

import subprocess
import sys

if __name__ == "__main__":
    sys.exit(subprocess.call(sys.argv[1:]))
