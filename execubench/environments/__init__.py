"""Python environments for heavy or conflicting packages, and child processes that run in them."""
