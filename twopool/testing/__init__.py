"""Tools for testing code that uses twopool."""

from typing import TYPE_CHECKING

from twopool.lazy import lazy_names

if TYPE_CHECKING:
    from twopool.testing.harness import Harness
    from twopool.testing.messages import message
    from twopool.testing.recorder import Run
else:
    # pytest imports this package at every start, whether or not a test uses it.
    _HOMES = {"Harness": "harness", "Run": "recorder", "message": "messages"}
    __getattr__ = lazy_names(__name__, _HOMES)

__all__ = ["Harness", "Run", "message"]
