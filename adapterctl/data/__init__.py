"""Users' rows of text, and the templates that turn them into prompts."""
