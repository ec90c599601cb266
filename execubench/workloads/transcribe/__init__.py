"""Speech to text with a Whisper-style model: word error rate, and the time of each stage."""
