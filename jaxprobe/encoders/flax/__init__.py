"""Models in Flax: the forward pass, and the ports."""
