"""What the pipeline asks of an executor. All that passes between the two is plain data."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

from twopool.executors.packing import Packed, Work
from twopool.headers import QueueRole
from twopool.observe.report import Report
from twopool.policy.retry import Failure

# A run's number, how many runs in a row ended alike, their start and end, and each one's report.
Result = tuple[int, int, float, float, Any]
KEY_SLOTS = 4  # more than one, so that a validator that hangs holds up no other message


class HandlerInfo(NamedTuple):
    """What the pipeline must know of a handler that it never imports."""

    name: str
    batch: bool
    body: Literal["json", "bytes", "typed"]
    has_key_function: bool
    is_async: bool


class RunnerId(NamedTuple):
    """One function of one pool: its handler, or the reading of keys that needs the user's code."""

    route: str
    pool: QueueRole
    reads_keys: bool = False


class Listener(Protocol):
    """Hears what becomes of each run. A cancelled run is heard of again when it really ends."""

    def on_ended(self, results: list[Result]) -> None: ...

    def on_returned(self, numbers: list[int]) -> None:
        """These must be run again, and have done no harm."""

    def on_cancelled(self, number: int) -> None:
        """The run was still going when `cancel` reached it."""

    def on_killed(self, numbers: list[int], cause: Failure | None) -> None:
        """Their process ended under them. There is a cause only if the one run is to blame."""

    def on_room(self) -> None:
        """The executor's `load` or `trouble` has changed."""


class Executor(Protocol):
    """Runs one function for one pool. Runs begin in the order of their numbers."""

    @property
    def load(self) -> int:
        """How many runs hold a slot, or wait for one."""

    @property
    def takes_ahead(self) -> bool:
        """Whether it can be given more runs than it has slots, and keeps those waiting."""

    @property
    def trouble(self) -> str | None:
        """Why it can run nothing for now."""

    def submit(self, work: list[Work], *, isolated: bool = False) -> None:
        """An isolated run gets a process to itself, where there are processes."""

    def running(self) -> dict[int, float]:
        """When each run began that is going on now."""

    def recall(self) -> None:
        """Return the runs that have not begun."""

    def cancel(self, number: int, *, timed_out: bool) -> None: ...

    def forget(self, tokens: list[int]) -> None:
        """Drop the validated bodies that were kept for runs which will not come."""


class Executors(Protocol):
    """All of a worker's executors. The application's lifespan lasts as long as the `async with`."""

    @property
    def handlers(self) -> Mapping[str, HandlerInfo]: ...

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, *error: Any) -> object: ...

    def open(self, runner: RunnerId, slots: int, listener: Listener) -> Executor: ...

    def parked(self, route: str, pool: QueueRole, message: Packed, facts: "ParkFacts") -> None:
        """Have the `on_park` hooks called."""

    def begin_stop(self) -> None:
        """From now on `message.stopping` is true."""

    async def finish_hooks(self) -> None: ...

    def health(self) -> Report:
        """Called from other threads."""


ParkFacts = tuple[str, str | None, int]  # the reason, the last error, and the attempts spent
