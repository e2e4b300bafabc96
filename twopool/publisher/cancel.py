"""Stopping a scheduled message or a retry from running."""

import time
from contextlib import closing
from datetime import timedelta
from typing import NamedTuple, Self
from uuid import UUID

from twopool.broker.blocking_sender import BlockingSender
from twopool.clock import Clock
from twopool.config import Settings, vhost
from twopool.errors import ConfigError, seconds
from twopool.fleet.cancel_list import Entry
from twopool.fleet.cancels import CancelWriter, open_writer
from twopool.fleet.records import as_message
from twopool.topology.names import Names
from twopool.wire import tables

MessageId = str | int | UUID

REMEMBER = timedelta(days=400)
ANNOUNCING_TAKES = 5  # seconds, at most


class Cancel(NamedTuple):
    """One call's arguments, checked."""

    route: str
    message_id: bytes
    remember_ms: int

    @classmethod
    def of(cls, route: str, message_id: MessageId, remember: float | timedelta) -> Self:
        if not isinstance(route, str) or "." in route or not 0 < len(route) <= 60:
            raise ConfigError(f"{route!r} is not the name of a route")
        raw = tables.raw_text(str(message_id)) if isinstance(message_id, MessageId) else b""
        if not 0 < len(raw) <= 255:
            raise ConfigError("message_id is what publish returned, or was given: 1 to 255 bytes")
        if (remember_ms := round(seconds("remember", remember) * 1000)) < 1000:
            raise ConfigError(f"remember={remember!r}: it must outlast the message's wait")
        return cls(route, raw, remember_ms)

    def store(self, writer: CancelWriter, clock: Clock) -> float:
        """It blocks. The result is how long the caller must then wait."""
        wait = writer.add(self.route, self.message_id, now := clock.unix_ms(), self.remember_ms)
        if clock.unix_ms() == now:  # what the caller publishes next must count as sent after it
            time.sleep(0.001)
        return wait


def writer_for(settings: Settings, namespace: str) -> CancelWriter:
    if settings.dedup_url is None:
        raise ConfigError(
            "cancel needs Redis: set TWOPOOL_DEDUP_URL, here and for the workers. Without it, "
            "`twopool waiting purge ROUTE --id ID` deletes a message that waits"
        )

    def announce(route: str, store: str) -> None:
        """So that a worker without this Redis knows. Only a route's first cancel needs it."""
        message = as_message(Entry(route, store)._asdict())
        with closing(BlockingSender(settings.urls, "publisher", ANNOUNCING_TAKES)) as sender:
            sender.send(*Names(namespace).to_cancels, *message).result()

    url = settings.dedup_url.get_secret_value()
    return open_writer(url, vhost(settings.urls[0]), namespace, announce)
