"""The web console. It shows what `operate` reads, and asks `operate` for every change."""

from twopool.extras import needs_extra

with needs_extra("console", "the console"):
    import jinja2  # noqa: F401
    import starlette  # noqa: F401

from twopool.console.app import Console

__all__ = ["Console"]
