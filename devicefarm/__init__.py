"""All that talks to AWS Device Farm."""
