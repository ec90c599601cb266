"""The official graders, which run in an environment of their own."""
