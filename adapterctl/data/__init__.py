"""Users' rows of text."""
