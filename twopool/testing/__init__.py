"""Tools for testing code that uses twopool."""
