"""The tables: what they hold, and their files."""
