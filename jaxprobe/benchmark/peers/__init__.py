"""What a researcher would write in PyTorch. Nothing here is slowed on purpose, or imports JAX."""
