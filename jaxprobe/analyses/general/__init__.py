"""Analyses for any labelled task."""
