"""Message bodies: from a caller's data to JSON, and from JSON to a handler's declared type."""
