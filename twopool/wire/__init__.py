"""Bytes to frames and properties, and back. Pure."""
