"""The Flax models. Each `*_weights.py` here is found by itself, and ports a family."""
