"""A message inside the broker, and the headers that the broker writes on it."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self

from twopool.wire import frames, tables
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties


@dataclass(frozen=True)
class StoredMessage:
    exchange: str
    key: str
    properties: bytes
    body: bytes
    returns: int = 0

    @property
    def headers(self) -> dict[str, Any]:
        return Properties.parse(self.properties).read_headers()

    @property
    def expiration(self) -> str | None:
        raw = Properties.parse(self.properties).fields.get("expiration")
        return None if raw is None else tables.text(raw)

    def delivery(self, tag: int = 0) -> Delivery:
        properties = self.properties
        if self.returns:
            properties = _with_header(
                Properties.parse(properties), "x-delivery-count", self.returns
            )
        address = frames.address(self.exchange, self.key)
        return Delivery(tag, bool(self.returns), address, properties, self.body)

    def returned(self) -> Self:
        return replace(self, returns=self.returns + 1)

    def dead(
        self, queue: str, reason: str, at: datetime, exchange: str, key: str
    ) -> "StoredMessage":
        """As it is published again, to this exchange and key, when it leaves a queue unhandled."""
        death = {
            "count": 1,
            "reason": reason,
            "queue": queue,
            "time": at,
            "exchange": self.exchange,
            "routing-keys": [self.key],
        }
        properties = Properties.parse(self.properties)
        if expiration := properties.fields.pop("expiration", None):
            death["original-expiration"] = tables.text(expiration)
        deaths = [death, *self.headers.get("x-death", [])]
        return StoredMessage(exchange, key, _with_header(properties, "x-death", deaths), self.body)


def _with_header(properties: Properties, name: str, value: object) -> bytes:
    others = [entry for entry in properties.headers if entry[0] != name.encode()]
    return Properties(properties.fields, others + tables.entries_of({name: value})).encode()
