"""What every package may use: files, hashing, text and child processes."""
