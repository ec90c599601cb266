"""RetrievalQA."""
