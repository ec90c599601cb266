"""How far a model's predictions are from a reference's, on the same tokens."""
