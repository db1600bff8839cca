"""From reading to using: what the model itself predicts, and what changes it."""
