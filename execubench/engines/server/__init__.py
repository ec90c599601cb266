"""The OpenAI-compatible server in front of a runner. It holds the tokenizer, the chat template and stop strings."""
