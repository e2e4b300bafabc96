"""A delivery on its way through a pool."""

from twopool.broker.port import Subscription
from twopool.envelope import Envelope
from twopool.headers import Headers, QueueRole
from twopool.policy.dedup import Claim
from twopool.wire.frames import Delivery


class Job:
    __slots__ = ("arrived", "claim", "copies", "delivery", "envelope", "role", "source")

    def __init__(
        self, delivery: Delivery, source: Subscription, role: QueueRole, now: float
    ) -> None:
        self.delivery = delivery
        self.source = source  # never a channel number, which a later channel may have too
        self.role = role
        self.arrived = now
        self.envelope: Envelope | None = None  # most fresh messages are never opened
        self.claim: Claim | None = None  # only on a route that folds
        self.copies = 1

    def open(self) -> Envelope:
        if self.envelope is None:
            self.envelope = Envelope.open(self.delivery)
        return self.envelope

    @property
    def headers(self) -> Headers:
        return self.open().headers

    @property
    def can_expire(self) -> bool:
        return self.envelope is not None and self.envelope.headers.expires is not None

    @property
    def batch_limit(self) -> int | None:
        return None if self.envelope is None else self.envelope.headers.batch

    def absorb(self, other: "Job") -> None:
        """Fold a copy into this job's place in line. `other` is left holding the loser."""
        assert self.claim is not None
        assert other.claim is not None
        if self.claim.absorb(other.claim):
            self.delivery, other.delivery = other.delivery, self.delivery
            self.envelope, other.envelope = other.envelope, self.envelope
            self.source, other.source = other.source, self.source
        self.copies += other.copies
        if other.arrived < self.arrived:
            self.arrived = other.arrived
        if self.envelope is not None and self.envelope.headers.attempts:
            fewest = min(self.envelope.headers.attempts, other.headers.attempts or 0)
            self.envelope.headers = self.envelope.headers._replace(attempts=fewest)
