"""Encoders whose vectors come from the user: a function, or a file."""
