"""What a backend calls."""
