"""What a configuration needs on the broker, and how to put it there."""
