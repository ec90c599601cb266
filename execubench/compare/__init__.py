"""Two builds against each other: time, memory, outputs and bytes."""
