"""What makes several workers act as one: ownership, and the store that they share."""
