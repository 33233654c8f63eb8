"""One adapter for each protocol, and the HTTP that they share."""
