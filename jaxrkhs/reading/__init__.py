"""What a user's function is, read from its traced program."""
