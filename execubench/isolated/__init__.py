"""Code that runs in other environments than execubench's own."""
