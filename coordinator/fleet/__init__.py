"""Which instances exist, what they are, and whether they may take requests."""
