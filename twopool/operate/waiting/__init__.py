"""Retries and scheduled messages, which wait in the ladder."""
