"""The engine that runs the library which Android apps ship."""
