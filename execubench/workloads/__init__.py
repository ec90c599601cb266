"""What a job asks of a model, and how the answers are graded."""
