"""The datasets' official grading code, run in an environment of its own."""
