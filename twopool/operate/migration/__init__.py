"""Replacing, removing and adopting queues without losing a message."""
