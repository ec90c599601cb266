"""Pictures and sound in an LLM's prompt. They are prepared on this machine, with no torch."""
