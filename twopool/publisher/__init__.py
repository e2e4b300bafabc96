"""Publishing to a namespace's routes, with confirms."""

from twopool.publisher.client import Publisher
from twopool.publisher.draft import Options

__all__ = ["Options", "Publisher"]
