"""A run or a sweep from its plan to its outcome, as library calls. The flows add the measuring."""
