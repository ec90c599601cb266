"""The kinds of tokenizer file, each read by its own library."""
