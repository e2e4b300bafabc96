"""Where dedup records are kept."""
