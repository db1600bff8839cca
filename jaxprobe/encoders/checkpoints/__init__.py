"""A model's files: finding them, and reading its weights."""
