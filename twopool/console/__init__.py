"""The web console. It shows what `operate` reads, and asks `operate` for every change."""

from twopool.extras import needs_extra

with needs_extra("console", "the console"):
    from twopool.console.app import Console

__all__ = ["Console"]
