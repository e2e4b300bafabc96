"""twopool in a Django project. Add "twopool.django" to `INSTALLED_APPS`."""

from typing import TYPE_CHECKING

from twopool.lazy import lazy_names

if TYPE_CHECKING:
    from twopool.django.outbox import apublish, publish, publish_many
    from twopool.django.project import app
else:
    # Django imports this package before its settings and models can be used.
    _HOMES = {"apublish": "outbox", "publish": "outbox", "publish_many": "outbox", "app": "project"}
    __getattr__ = lazy_names(__name__, _HOMES)

__all__ = ["app", "apublish", "publish", "publish_many"]
