"""The records that execubench reads and writes."""
