"""Going through a queue on the broker without losing, hiding or delaying a message."""
