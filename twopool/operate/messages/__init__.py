"""What parked and waiting messages share: choosing, counting, showing and deleting them."""
