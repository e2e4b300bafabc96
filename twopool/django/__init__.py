"""twopool in a Django project. Add "twopool.django" to `INSTALLED_APPS`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from twopool.django.outbox import apublish, publish, publish_many
    from twopool.django.project import app
else:
    # Django imports this package before its settings and models can be used.
    _HOMES = {"apublish": "outbox", "publish": "outbox", "publish_many": "outbox", "app": "project"}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'twopool.django' has no attribute {name!r}")
        return getattr(import_module(f"twopool.django.{_HOMES[name]}"), name)


__all__ = ["app", "apublish", "publish", "publish_many"]
