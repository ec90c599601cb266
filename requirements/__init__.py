"""Hash-pinned locks, shipped so that an installed execubench can build its other environments."""
