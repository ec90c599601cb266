"""One table across a run's models and devices, made from its summary."""
