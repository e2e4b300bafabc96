"""Decisions, with time and randomness passed in. Pure."""
