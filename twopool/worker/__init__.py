"""A running worker: its start and stop, signals, repair and health."""
