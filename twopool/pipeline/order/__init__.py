"""What an ordered route needs around `schedule/order.py`: a journal, and its own consuming."""
