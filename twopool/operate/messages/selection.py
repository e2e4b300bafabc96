"""The filters that choose among parked or waiting messages."""

import json
from dataclasses import dataclass
from typing import NamedTuple, Self

from twopool.errors import ConfigError
from twopool.operate.messages.fields import check_source, field_reader
from twopool.operate.messages.message import Facts, StoredMessage
from twopool.wire.tables import raw_text

FACTS = ("route", "reason", "error", "group")


class Where(NamedTuple):
    """One of `FACTS`, or a source such as `json:customer`, and its exact text. None is "unset"."""

    field: str
    value: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        field, _, value = text.partition("=")
        if not value:  # an unset shell variable must not choose anything
            raise ConfigError(f"{text[:80]!r}: write header:NAME=VALUE or json:PATH=VALUE")
        check_field(field)
        return cls(field, value)


def check_field(field: str) -> None:
    if field not in FACTS:
        check_source(field)


@dataclass(frozen=True)
class Selection:
    """A message must pass every filter that is set. Times are Unix ms."""

    route: str | None = None
    reason: str | None = None
    error: str | None = None  # a part of it, in any case
    groups: frozenset[str] = frozenset()
    ids: frozenset[str] = frozenset()
    refs: frozenset[str] = frozenset()
    where: tuple[Where, ...] = ()
    search: str | None = None  # text in its properties, headers or body; ASCII in any case
    before: float | None = None
    after: float | None = None
    due_before: float | None = None
    limit: int | None = None
    newest: int | None = None  # unlike `before`, it lets a message of unknown age pass

    @property
    def reads_content(self) -> bool:
        return bool(self.refs or self.search or any(f not in FACTS for f, _ in self.where))

    def takes_facts(self, facts: Facts) -> bool:
        since = facts.since
        return (
            (self.route is None or self.route == facts.route)
            and (self.reason is None or self.reason == facts.reason)
            and (self.error is None or self.error.casefold() in (facts.error or "").casefold())
            and (not self.groups or facts.group in self.groups)
            and (not self.ids or facts.id in self.ids)
            and (self.before is None or (since is not None and since <= self.before))
            and (self.after is None or (since is not None and since >= self.after))
            and (self.due_before is None or (facts.due or 0) <= self.due_before)
            and (self.newest is None or (since or 0) <= self.newest)
            and (not self.where or all(getattr(facts, f) == v for f, v in self.where if f in FACTS))
        )

    def takes_content(self, message: StoredMessage) -> bool:
        return (
            (not self.search or _contains(message, self.search))
            and (not self.refs or message.ref in self.refs)
            and all(field_reader(f)(message) == v for f, v in self.where if f not in FACTS)
        )


def _contains(message: StoredMessage, text: str) -> bool:
    """JSON may hold the text with escapes."""
    raw = (message.delivery.properties + message.delivery.body).lower()
    return raw_text(text).lower() in raw or json.dumps(text)[1:-1].encode().lower() in raw
