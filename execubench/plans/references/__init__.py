"""What an export can be held against: a checkpoint, another .pte, or saved outputs. They run on this machine."""
