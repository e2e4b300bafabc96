"""A module for each part of the console. Its `ROUTES` are the addresses that it answers."""
