"""Tools for testing code that uses twopool."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from twopool.testing.harness import Harness
    from twopool.testing.messages import message
    from twopool.testing.recorder import Run
else:
    # pytest imports this package at every start, whether or not a test uses it.
    _HOMES = {"Harness": "harness", "Run": "recorder", "message": "messages"}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'twopool.testing' has no attribute {name!r}")
        return getattr(import_module(f"twopool.testing.{_HOMES[name]}"), name)


__all__ = ["Harness", "Run", "message"]
