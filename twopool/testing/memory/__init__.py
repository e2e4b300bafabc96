"""As much of RabbitMQ as twopool uses, in memory. One suite of tests holds the two together."""

from twopool.testing.memory.broker import MemoryBroker

__all__ = ["MemoryBroker"]
