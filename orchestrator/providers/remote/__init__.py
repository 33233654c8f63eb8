"""Dial-out workers, called peers, as a provider. It knows nothing of the database."""
