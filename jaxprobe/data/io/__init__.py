"""Bytes into text, tables and values, and downloads."""
