"""Messages that are written in a database transaction, and published once it has committed."""

from typing import TYPE_CHECKING

from twopool.extras import needs_extra

if TYPE_CHECKING:
    from twopool.outbox.sqlalchemy import Outbox
else:
    # Django's outbox uses the rest of this package, and needs no SQLAlchemy.
    def __getattr__(name: str) -> object:
        if name != "Outbox":
            raise AttributeError(f"module 'twopool.outbox' has no attribute {name!r}")
        with needs_extra("sqlalchemy", "Outbox"):
            from twopool.outbox.sqlalchemy import Outbox
        return Outbox


__all__ = ["Outbox"]
