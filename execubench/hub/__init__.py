"""The Hugging Face Hub: files and listings."""
