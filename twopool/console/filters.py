"""Filters as they stand in an address, and the `Selection` that they mean."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from urllib.parse import urlencode

from twopool.console.recent import Recent
from twopool.errors import ConfigError
from twopool.operate.messages.selection import Selection, Where, check_field
from twopool.text import without_passwords

LONGEST_VALUE = 300
MOST_ALIASES = 10_000
MOST_FIELDS = 5

# The key `is.error` asks for that exact error; `as.error` for the one with that alias;
# `no.error` for messages that have none.
_EXACT = ("is", "as", "no")


class Aliases:
    """Short names for values that cannot stand in an address: long, odd, or with a password."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(16)
        self._values: Recent[str, str] = Recent(MOST_ALIASES)

    def write(self, field: str, value: str | None) -> tuple[str, str]:
        if value is None:
            return f"no.{field}", "1"
        is_plain = 0 < len(value) <= LONGEST_VALUE and value.isprintable()
        if is_plain and without_passwords(value) == value:
            return f"is.{field}", value
        alias = blake2b(ascii(value).encode(), key=self._key, digest_size=12).hexdigest()
        self._values.put(alias, value)
        return f"as.{field}", alias

    def read(self, key: str, text: str) -> Where:
        form, _, field = key.partition(".")
        check_field(field)
        if form != "as":
            return Where(field, text if form == "is" else None)
        if (value := self._values.get(text)) is None:
            raise ConfigError(f"this link's {field} is no longer known: choose it again")
        return Where(field, value)


@dataclass(frozen=True)
class Filters:
    """What a page of messages was asked for. An empty value is the same as none."""

    query: Mapping[str, str]
    aliases: Aliases

    @property
    def route(self) -> str | None:
        return self.query.get("route")

    @property
    def exact(self) -> dict[str, Where]:
        keys = [key for key in self.query if "." in key and key.partition(".")[0] in _EXACT]
        return {key: self.aliases.read(key, self.query[key]) for key in keys}

    @property
    def selection(self) -> Selection:
        query = self.query
        typed = [Where.parse(query["where"])] if "where" in query else []
        # With a message's time, its ref need not be worked out for every other message.
        since = self.number("at") if "ref" in query and "at" in query else None
        return Selection(
            route=self.route,
            reason=query.get("reason"),
            search=query.get("q"),
            where=(*self.exact.values(), *typed),
            refs=frozenset([query["ref"]] if "ref" in query else []),
            limit=1 if "ref" in query else None,
            before=since,
            after=since,
        )

    def by(self, default: tuple[str, ...]) -> tuple[str, ...]:
        fields = [field.strip() for field in self.query.get("by", "").split(",") if field.strip()]
        if len(fields) > MOST_FIELDS:
            raise ConfigError(f"group by at most {MOST_FIELDS} fields")
        for field in fields:
            check_field(field)
        return tuple(dict.fromkeys(fields)) or default

    def number(self, key: str) -> int:
        text = self.query.get(key, "1")
        if not (text.isascii() and text.isdigit() and len(text) < 16 and int(text)):
            raise ConfigError(f"{key}={text[:80]}: write a whole number, 1 or more")
        return int(text)

    def described(self) -> list[tuple[str, str]]:
        """Each filter's key, and the filter in words."""
        words = {"route": "route is", "reason": "reason is", "q": "contains", "where": "has"}
        plain = [(k, f"{words[k]} {self.query[k]}") for k in words if k in self.query]
        return plain + [
            (key, f"has no {field}" if value is None else f"{field} is {value}")
            for key, (field, value) in self.exact.items()
        ]

    def narrowed(self, values: Mapping[str, str | None]) -> "Filters":
        """To one row of a summary."""
        asked = {"route": self.route, "reason": self.query.get("reason")}
        news = [pair for pair in values.items() if not asked.get(pair[0])]
        more = dict(self.aliases.write(field, value) for field, value in news)
        return Filters({**self.query, **more}, self.aliases)

    def broad_link(self, *without: str) -> str:
        """Back from one row or message, to the list that it was in."""
        return self.link("do", "ref", "at", "expired", *self.exact, *without)

    def link(self, *without: str, **changes: object) -> str:
        """The query string for the same filters with these changes, from the first page."""
        kept = {k: v for k, v in self.query.items() if k not in ("page", "rows", *without)}
        return "?" + urlencode({k: v for k, v in (kept | changes).items() if v}, safe=":,")
