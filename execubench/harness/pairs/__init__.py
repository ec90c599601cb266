"""A comparison's paired launches, and the rule that stops them."""
