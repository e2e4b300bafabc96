"""Counting messages by what they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from twopool.errors import ConfigError
from twopool.operate.messages.fields import field_reader
from twopool.operate.messages.message import Facts, StoredMessage
from twopool.operate.messages.selection import FACTS, Selection, Where, check_field

MOST_ROWS = 10_000
OTHER_ERRORS, OTHERS = "(other errors)", "(others)"

Key = tuple[str | None, ...]


@dataclass(slots=True)
class Row:
    """The messages that have the same value in each field counted by. Times are Unix ms."""

    values: dict[str, str | None]
    first_id: str | None
    is_rest: bool = False  # it stands for many values, past the limit on rows
    count: int = 0
    oldest: int | None = None
    newest: int | None = None
    next_due: int | None = None
    last_due: int | None = None

    def add(self, facts: Facts) -> None:
        self.count += 1
        if (since := facts.since) is not None:
            if self.oldest is None or since < self.oldest:
                self.oldest = since
            if self.newest is None or since > self.newest:
                self.newest = since
        if (due := facts.due) is not None:
            if self.next_due is None or due < self.next_due:
                self.next_due = due
            if self.last_due is None or due > self.last_due:
                self.last_due = due


@dataclass(frozen=True)
class Summary:
    """What a selection chose, with the largest row first."""

    selection: Selection
    by: tuple[str, ...]
    rows: list[Row]

    @property
    def total(self) -> int:
        return sum(row.count for row in self.rows)

    def counted(self, row: Row | None = None) -> Selection:
        """For acting on all of these, or on one row: no more, and none that came later."""
        rows = self.rows if row is None else [row]
        if row is not None and row.is_rest:
            raise ConfigError("that row stands for many values: narrow the filters instead")
        own = () if row is None else tuple(Where(*pair) for pair in row.values.items())
        return replace(
            self.selection,
            where=self.selection.where + own,
            limit=sum(each.count for each in rows),
            newest=max((each.newest or 0 for each in rows), default=0),
        )


class Tally:
    """A summary in the making. Its memory is bounded however many values there are."""

    def __init__(self, by: Sequence[str]) -> None:
        for field in by:
            check_field(field)
        self._by = by = tuple(dict.fromkeys(by))
        self._rows: dict[Key, Row] = {}
        self.reads_content = any(field not in FACTS for field in by)
        self._key_of: Callable[[Facts], Key] = lambda facts: tuple([getattr(facts, f) for f in by])
        if len(self._by) > 1:
            self._key_of = attrgetter(*self._by)

    def add(self, facts: Facts, message: StoredMessage | None = None) -> None:
        """It needs the message if it `reads_content`."""
        key: Key
        if self.reads_content:
            assert message is not None
            key = tuple(
                getattr(facts, field) if field in FACTS else field_reader(field)(message)
                for field in self._by
            )
        else:
            key = self._key_of(facts)
        (self._rows.get(key) or self._new_row(key, facts)).add(facts)

    def summary(self, selection: Selection) -> Summary:
        return Summary(selection, self._by, sorted(self._rows.values(), key=lambda r: -r.count))

    def _new_row(self, key: Key, facts: Facts) -> Row:
        """Past the limit, first the groups and other fields are merged, and then the errors."""
        values = exact = dict(zip(self._by, key, strict=True))
        if len(self._rows) >= MOST_ROWS:
            kept = ("route", "reason", "error")
            values = {field: value if field in kept else OTHERS for field, value in exact.items()}
            is_full = values == exact or len(self._rows) >= 2 * MOST_ROWS
            if is_full and "error" in values and tuple(values.values()) not in self._rows:
                values = values | {"error": OTHER_ERRORS}
        return self._rows.setdefault(tuple(values.values()), Row(values, facts.id, values != exact))
