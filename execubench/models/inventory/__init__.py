"""The pinned models, and the scan that finds them."""
