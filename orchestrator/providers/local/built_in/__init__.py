"""The models that need no code. Only a model's own process imports them, and with them torch."""
