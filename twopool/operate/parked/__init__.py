"""The messages that a route gave up on."""
