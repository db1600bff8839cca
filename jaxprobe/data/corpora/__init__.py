"""Sentences in several languages, without labels."""
