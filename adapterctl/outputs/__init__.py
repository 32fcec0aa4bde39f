"""Output folders that appear whole or not at all, and the receipt that each one carries."""
