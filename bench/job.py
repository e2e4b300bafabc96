"""What a contestant's process is asked to do, and the messages that it does it with."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

Payload = dict[str, Any]

# Stand-ins of a fixed width, which the harness overwrites in a captured message.
SERIAL = "#" * 10
KEY = "~" * 4
SENT = "@" * 18
CUSTOMER = 184467

JOB_VARIABLE = "BENCH_JOB"


@dataclass(frozen=True)
class Job:
    url: str = ""
    folder: str = ""
    handler: Literal["empty", "scripted", "typed", "folded", "sqlite"] = "empty"
    plain: bool = False  # `def`, where a contestant offers both that and `async def`
    batch: bool = False
    size: int = 220
    headers: int = 0
    routes: int = 1
    slots: int | None = None  # for both pools together; None leaves it to the contestant
    work_seconds: float = 0.01
    timeout: float = 0.5
    delay: float = 1
    two_queues: bool = False
    reject: bool = False
    classic: bool = False
    prefork: bool = False
    ack_every: int = 1
    publisher: Literal["one", "grouped", "options", "many", "sync"] = "one"
    toml: str = ""  # twopool's route settings, beyond its defaults
    http: str = ""
    dedup_url: str = ""
    outbox_url: str = ""
    same_message: bool = False  # the bare socket's messages are as twopool sends them

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[JOB_VARIABLE]))

    def environment(self) -> dict[str, str]:
        return {JOB_VARIABLE: json.dumps(asdict(self))}

    @property
    def route_names(self) -> list[str]:
        return [f"route{number:02}" for number in range(self.routes)]

    @property
    def extra_headers(self) -> dict[str, Any]:
        return {f"header-{number:02}": f"value-{number:02}" for number in range(self.headers)}

    def slots_of(self, pool: str) -> int | None:
        """Two pools share the slots four to one, as twopool's defaults do."""
        if self.slots is None or not self.two_queues:
            return self.slots
        return self.slots // 5 if pool == "secondary" else self.slots - self.slots // 5

    def prefetch(self, pool: str = "primary") -> int:
        """A peer's best: deep for an instant handler, and a message in reserve for a slow one."""
        slots = self.slots_of(pool)
        return 2 * slots if slots else min(1000 // self.routes, 64_000_000 // self.size)


@dataclass(frozen=True)
class Letter:
    """A kind of message: what a scripted handler does with it, and where it starts."""

    do: Literal[
        "timed",
        "timed-retry",
        "work",
        "logged",
        "slow",
        "fail",
        "fail-at-once",
        "fail-once",
        "hang",
        "burn",
    ] = "work"
    lane: Literal["fresh", "retried", "scheduled"] = "fresh"


def payload(size: int, do: str = "work") -> Payload:
    """An order event whose compact JSON is `size` bytes long."""
    order = {
        "id": SERIAL,
        "sku": KEY,
        "sent": SENT,
        "do": do,
        "customer": CUSTOMER,
        "total": 129.95,
        "express": True,
        "tags": ["gift", "eu"],
        "note": "",
    }
    room = size - len(encode(order))
    return {**order, "note": "x" * room} if room >= 0 else {"n": "x" * (size - len('{"n":""}'))}


def encode(data: Payload) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode()
