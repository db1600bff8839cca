"""Encoders that run in PyTorch: LASER, ELMo, and Hugging Face models with no Flax port."""
