"""`verify`: derives all that results state again, and says what it could only hash."""
