"""One route's settings. The docstrings under the fields are the JSON Schema's descriptions."""

import math
import re
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from twopool.config.section import BadSetting, Section
from twopool.config.units import (
    Duration,
    Number,
    OptionalDuration,
    OptionalRate,
    Size,
    format_duration,
    optional,
)

LONGEST_DEMOTE_AFTER = 49 * 86400  # a queue's TTL is 32 bits of milliseconds


def matching(pattern: str, rule: str) -> AfterValidator:
    """Like `Field(pattern=)`, but the error gives the rule in words."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(rule)
        return text

    return AfterValidator(check)


Count = Annotated[int, Field(ge=1, le=2**31 - 1), Number]
Slots = Annotated[int, Field(ge=1, le=10_000), Number]
ExchangeName = Annotated[
    str, matching(r"[A-Za-z0-9_.:@#,/+ -]{1,127}", "use 1 to 127 letters, digits or _.:@#,/+-")
]
KeySource = Annotated[
    str,
    matching(
        r"body|message_id|exchange|routing_key|header:\S.*|json:[^.\s][^.]*(\.[^.]+)*",
        "choose from body, message_id, exchange, routing_key, header:NAME, json:PATH",
    ),
]
_OneOrMany = BeforeValidator(
    lambda value: (value,) if isinstance(value, str) else value,
    json_schema_input_type=str | list[str],
)


class Kind(StrEnum):
    """What a message means, and so when a duplicate of it may be dropped."""

    PAYLOAD = "payload"
    REFERENCE = "reference"
    SIGNAL = "signal"
    COUNTER = "counter"


class Bind(Section):
    """Also listen to an exchange that someone else declares."""

    exchange: ExchangeName
    key: str = ""
    """The binding key. A fanout exchange needs none."""

    @field_validator("key")
    @classmethod
    def _fits_amqp(cls, key: str) -> str:
        if len(key.encode()) > 255:
            raise ValueError("should be at most 255 bytes")
        return key


class Primary(Section):
    """The pool for fresh messages."""

    concurrency: Slots = 16
    """Runs at once, in each worker."""
    demote_after: OptionalDuration = None
    """Move a message to the secondary queue once it has waited this long."""

    @field_validator("demote_after")
    @classmethod
    def _fits_a_ttl(cls, seconds: float | None) -> float | None:
        if seconds and seconds > LONGEST_DEMOTE_AFTER:
            raise ValueError(f"should be at most {format_duration(LONGEST_DEMOTE_AFTER)}")
        return seconds


class Secondary(Section):
    """The pool for failed, scheduled and stale messages."""

    concurrency: Slots = 4
    """Runs at once, in each worker process. Left unset, a quarter of the primary's."""
    rate: OptionalRate = None
    """Most runs in this pool, in each worker process."""


class Schedule(Section):
    """When a failed message runs again."""

    attempts: Count = 20
    """Runs before the message is parked, the first included."""
    first: Duration = 1.0
    """The delay after the first failure."""
    factor: Annotated[float, Field(ge=1), Number] = 2.0
    """Each delay is this many times the one before."""
    longest: Duration = 600.0
    """Delays stop growing here."""
    jitter: Annotated[float, Field(ge=0, le=1), Number] = 0.2
    """Up to this share is added to each delay, at random."""

    @model_validator(mode="after")
    def _grows(self) -> Self:
        if self.first > self.longest:
            first, longest = format_duration(self.first), format_duration(self.longest)
            raise BadSetting(["first"], f" = {first}: longer than longest = {longest}; raise that")
        return self

    def delay(self, attempt: int) -> float:
        """Seconds to wait after this many failed runs, before jitter."""
        try:
            return min(self.first * self.factor ** max(attempt - 1, 0), self.longest)
        except OverflowError:
            return self.longest

    def span(self) -> float:
        """Seconds of waiting from the first failure to the last attempt, before jitter."""
        waits = self.attempts - 1
        if self.factor == 1:
            return waits * self.first
        growing = min(waits, math.ceil(math.log(self.longest / self.first, self.factor)))
        rise = self.first * (self.factor**growing - 1) / (self.factor - 1)
        return rise + (waits - growing) * self.longest


class BreakerSettings(Section):
    """Pause a route whose handler keeps failing."""

    failures: Count = 20
    """Failures in a row that open the breaker."""
    cooldown: Duration = 5.0
    """The pause before a trial run."""
    overflow: Literal["wait", "demote"] = "wait"
    """While it is open, fresh messages wait in order or move to the secondary queue."""


class BufferSettings(Section):
    """Gather messages before they run, to fold duplicates and build batches."""

    size: Slots = 500
    """Flush at this many messages."""
    max_wait: Duration = 1.0
    """Flush this long after the first message."""
    idle: OptionalDuration = None
    """Flush once no message has come for this long."""
    max_bytes: Count = 16 * 2**20
    """Flush at this many bytes of bodies."""


class Dedup(Section):
    """Which messages are copies of each other."""

    key: Annotated[tuple[KeySource, ...], _OneOrMany] = ()
    """body, message_id, exchange, routing_key, header:NAME or json:PATH, or a list of them."""
    window: OptionalDuration = None
    """At most one run for a key in this time."""


class Limit(Section):
    """The most that the whole fleet runs, in both pools together. The primary pool goes first."""

    concurrency: Annotated[Count | None, optional(Count)] = None
    """Runs at once."""
    rate: OptionalRate = None
    """Runs in a period."""

    @property
    def is_set(self) -> bool:
        return bool(self.concurrency or self.rate)


class GroupBreaker(Section):
    """Stop a group whose runs keep failing, and try it with one run now and then."""

    failures: Count = 10
    """Failures in a row that open the group's breaker."""
    cooldown: Duration = 30.0
    """The pause before a trial run."""


class Group(Limit):
    """Whose each message is, so that one customer never delays the others. Limits are for each."""

    key: Annotated[tuple[KeySource, ...], _OneOrMany] = ()
    """As dedup.key. Unset, the producer's twopool-group header."""
    breaker: Annotated[GroupBreaker | None, optional(GroupBreaker)] = None


class Order(Section):
    """Run each key's messages one at a time and in order, through all their retries."""

    key: Annotated[tuple[KeySource, ...], _OneOrMany, Field(min_length=1)]
    """As dedup.key. A message with no key is in no sequence."""


class Route(Section):
    """One kind of work: its queues, its two pools and its handler."""

    kind: Kind = Kind.PAYLOAD
    format: Literal["plain", "celery"] = "plain"
    """With "celery", its messages are Celery's tasks, and `@app.task` registers each."""
    timeout: Duration = 60.0
    """A run that takes longer has failed."""
    executor: Literal["shared", "process"] = "shared"
    """With "process", each run has a process to itself, which is killed at the timeout."""
    max_memory: Annotated[Size | None, optional(Size)] = None
    """With that executor, a run fails when its process takes more than this."""
    bind: tuple[Bind, ...] = ()
    rate: OptionalRate = None
    """Most runs in both pools together, in each worker process. The primary pool goes first."""
    primary: Primary = Primary()
    secondary: Secondary = Field(default=Secondary(), validate_default=True)
    retry: Schedule = Schedule()
    breaker: Annotated[BreakerSettings | None, optional(BreakerSettings)] = None
    buffer: Annotated[BufferSettings | None, optional(BufferSettings)] = None
    dedup: Annotated[Dedup | None, optional(Dedup)] = None
    limit: Annotated[Limit | None, optional(Limit)] = None
    group: Annotated[Group | None, optional(Group)] = None
    order: Annotated[Order | None, optional(Order)] = None

    @property
    def has_fleet_limits(self) -> bool:
        group = self.group or Group()
        return bool((self.limit and self.limit.is_set) or group.is_set or group.breaker)

    @property
    def needs_one_view(self) -> bool:
        """Whether its workers must share a store, or else leave it to one owner."""
        return self.kind in (Kind.REFERENCE, Kind.SIGNAL) or self.is_capped

    @property
    def is_capped(self) -> bool:
        """Whether a run that this worker does not know of would break a promise."""
        return self.has_fleet_limits or self.order is not None

    @model_validator(mode="after")
    def _can_keep_order(self) -> Self:
        demotes = "a demoted message would be overtaken by later ones"
        folds = "folding would run a later message in the place of an earlier one"
        for keys, is_set, why in (
            (["primary", "demote_after"], self.primary.demote_after, demotes),
            (["breaker", "overflow"], self.breaker and self.breaker.overflow == "demote", demotes),
            (["kind"], self.kind in (Kind.REFERENCE, Kind.SIGNAL), folds),
            (["dedup"], self.dedup, folds),
        ):
            if self.order and is_set:
                raise BadSetting(keys, f": it cannot go with `order`, since {why}")
        return self

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.limit and not self.limit.is_set:
            raise BadSetting(["limit"], ": give a concurrency or a rate, or set limit = false")
        return self

    def slots(self, pool: str) -> int:
        return (self.primary if pool == "primary" else self.secondary).concurrency

    @model_validator(mode="after")
    def _has_a_process_to_limit(self) -> Self:
        if self.max_memory and self.executor != "process":
            raise BadSetting(["max_memory"], ': it needs executor = "process"')
        return self

    @field_validator("secondary")
    @classmethod
    def _follows_the_primary(cls, secondary: Secondary, info: ValidationInfo) -> Secondary:
        most = info.data.get("primary", Primary()).concurrency
        if "concurrency" not in secondary.model_fields_set:
            # It stays marked as unset, so that it follows a later change of the primary too.
            values = dict(secondary, concurrency=max(most // 4, 1))
            return Secondary.model_construct(secondary.model_fields_set, **values)
        if secondary.concurrency > most:
            problem = f" = {secondary.concurrency}: should not exceed primary.concurrency = {most}"
            raise BadSetting(["concurrency"], problem)
        return secondary

    @model_validator(mode="after")
    def _counts_every_copy(self) -> Self:
        if self.kind is Kind.COUNTER and self.dedup:
            raise BadSetting(["dedup"], ": every message of a counter counts; set dedup = false")
        return self
