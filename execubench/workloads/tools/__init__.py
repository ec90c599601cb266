"""How tools are offered to a model, and how its calls are read."""
