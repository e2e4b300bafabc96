"""What the runtime asks of a store: dedup records, and limits."""

from collections.abc import Sequence
from typing import Protocol

from twopool.policy.dedup import Claim, Ending, Rules, Ticket, Verdict
from twopool.policy.limits import Grant, Health, Limits, Refusal, Released

Finished = tuple[bytes, Ticket, bool]  # the key, its ticket, and whether the run succeeded


class StoreDown(Exception):
    """The store did not answer, or is full."""


class Store(Protocol):
    """Its calls take effect in the order in which they are made."""

    @property
    def is_shared(self) -> bool:
        """Whether other workers use it too, just now."""

    @property
    def clock(self) -> str:
        """The name that stamps from this store carry."""

    @property
    def lapses(self) -> int:
        """Goes up whenever runs may have begun that the store does not know of."""

    async def connect(self) -> None:
        """Learn the clock's name. Until then, every stamp counts as another clock's."""

    async def begin(self, claims: Sequence[Claim], rules: Rules) -> list[Verdict]: ...

    async def finish(self, runs: Sequence[Finished], rules: Rules) -> list[Ending]: ...

    async def acquire(self, groups: Sequence[str | None], limits: Limits) -> list[Grant | Refusal]:
        """For one run of each of these groups."""

    async def release(
        self, runs: Sequence[tuple[Grant, Health]], limits: Limits
    ) -> list[Released]: ...

    async def close(self) -> None: ...
