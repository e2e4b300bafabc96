"""What a test can read from the harness."""

from dataclasses import dataclass
from typing import Any

from twopool.message import Message


@dataclass
class Run:
    """One call of a handler. Times are virtual seconds since the harness was made."""

    route: str
    pool: str
    at: float
    messages: list[Message[Any]]
    ended: float | None = None
    error: BaseException | None = None
    """What the handler raised, or else the first error given to `message.fail`."""

    @property
    def message(self) -> Message[Any]:
        """The only one. For a batch, see `messages`."""
        (message,) = self.messages
        return message

    @property
    def succeeded(self) -> bool:
        return self.ended is not None and self.error is None


@dataclass(frozen=True)
class Parked:
    message: Message[Any]
    reason: str | None
    """exhausted, rejected, invalid, expired or crashed."""
    error: str | None
    attempts: int
