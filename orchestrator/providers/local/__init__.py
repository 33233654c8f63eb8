"""Models that a worker runs itself, each in a process of its own."""
