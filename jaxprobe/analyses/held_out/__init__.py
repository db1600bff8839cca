"""Holding out families of languages: the tasks, the joint ridge, and the verdicts."""
