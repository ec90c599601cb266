"""The acceptance checks of the server contract."""
