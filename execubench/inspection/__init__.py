"""`execubench inspect`: what a model file holds, and where it fits."""
