"""From a comparison's sealed folder to its row."""
