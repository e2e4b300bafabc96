"""Publishing to a namespace's routes, with confirms."""

from twopool.publisher.client import Publisher
from twopool.publisher.options import Options

__all__ = ["Options", "Publisher"]
