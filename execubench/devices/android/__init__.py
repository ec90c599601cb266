"""Android phones. The parsers are pure functions of text: they skip what they do not know, and never raise."""
