"""What operators do to a live topology."""
