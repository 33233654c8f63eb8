"""Processes that do what this one cannot, or not as quickly."""
