"""What passes from stage to stage: a delivery as a job, and the jobs of one call as a run.

Both are made for every message, and a `Struct` is made in a third of the time of a dataclass.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from twopool.broker.port import Subscription
from twopool.envelope import Envelope
from twopool.executors.packing import Extras, Packed, pack_envelope
from twopool.headers import Headers, QueueRole
from twopool.message import NO_POOL, Message, PoolContext, about
from twopool.policy.cancels import Sending, sending_of
from twopool.policy.dedup import Claim, Stamp, Ticket
from twopool.policy.limits import Grant
from twopool.policy.retry import Failure
from twopool.wire.frames import Delivery

MOST_SENDINGS = 100  # that a job remembers; one that stands for more cannot be cancelled


class Token:
    """Names a validated body that an executor keeps. It is forgotten when its job is gone."""

    def __init__(self, number: int, forgotten: list[int]) -> None:
        self.number = number
        self._forgotten = forgotten

    def __del__(self) -> None:
        self._forgotten.append(self.number)


class Job(Struct, eq=False):
    """A delivery on its way through a pool."""

    delivery: Delivery
    source: Subscription  # never a channel number, which a later channel may have too
    role: QueueRole
    arrived: float
    envelope: Envelope | None = None  # most fresh messages are never opened
    claim: Claim | None = None  # only on a route that folds
    token: Token | None = None
    group: str | None = None
    overflow: int | None = None  # the number of the overflow queue that it came from
    sequence: Any = None  # its key on an ordered route, while it is that key's current job
    copies: int = 1
    cancelled: int = 0  # of those copies
    _sendings: list[Sending] | None = None

    def open(self) -> Envelope:
        if self.envelope is None:
            self.envelope = Envelope.open(self.delivery)
        return self.envelope

    def twin(self) -> "Job":
        """Another job for the same delivery, so that it can be copied while this one runs."""
        twin = Job(self.delivery, self.source, self.role, self.arrived)
        twin.envelope, twin.group = self.envelope, self.group
        return twin

    def pack(self) -> Packed:
        return Packed(self.delivery, self.extras())

    def extras(self) -> Extras | None:
        envelope, group, token = self.envelope, self.group, self.token
        if envelope is None and token is None and group is None and self.copies == 1:
            return None
        return Extras(
            None if envelope is None else pack_envelope(envelope, self.delivery),
            self.copies,
            None if group is None else group.encode("utf-8", "surrogatepass"),
            None if token is None else token.number,
        )

    @property
    def headers(self) -> Headers:
        """For a copy of it."""
        headers = self.open().headers
        if self.copies > 1:
            headers = headers.replace(folded=1)
        return headers if self.group is None else headers.replace(group=self.group)

    def message(self, context: PoolContext = NO_POOL) -> Message[Any]:
        """With no state, and none of the user's code."""
        message: Message[Any] = Message(self.delivery, self.envelope, context)
        message._group = self.group
        return message

    def about(self) -> dict[str, Any]:
        return about(self.message())

    @property
    def is_lost(self) -> bool:
        """Whether its channel is gone, so that it can no longer be acknowledged."""
        return self.source.ended.done()

    @property
    def can_expire(self) -> bool:
        return self.envelope is not None and self.envelope.headers.expires is not None

    @property
    def batch_limit(self) -> int | None:
        return None if self.envelope is None else self.envelope.headers.batch

    @property
    def sendings(self) -> list[Sending]:
        """Its own, and in the secondary pool those of the duplicates that it stands for."""
        return self._sendings or [sending_of(self.open())]

    def absorb(self, other: "Job") -> None:
        """Fold a duplicate into this job's place in the queue. `other` is left as the loser."""
        assert self.claim is not None
        assert other.claim is not None
        if self.role is not QueueRole.PRIMARY and self.copies + other.copies <= MOST_SENDINGS:
            self._sendings = self.sendings + other.sendings
        if self.claim.absorb(other.claim):
            self.delivery, other.delivery = other.delivery, self.delivery
            self.envelope, other.envelope = other.envelope, self.envelope
            self.source, other.source = other.source, self.source
            self.token, other.token = other.token, self.token
        self.copies += other.copies
        if other.arrived < self.arrived:
            self.arrived = other.arrived
        if self.envelope is not None and self.envelope.headers.attempts:
            fewest = min(self.envelope.headers.attempts, other.headers.attempts or 0)
            self.envelope.headers = self.envelope.headers.replace(attempts=fewest)


class Lease:
    """The store's leave for a run, which holds only as long as the view's `epoch` does."""

    __slots__ = ("epoch", "grant", "issuer")

    def __init__(self, epoch: tuple[int, int, bool], grant: Grant | None = None) -> None:
        self.epoch = epoch
        self.grant = grant
        self.issuer = epoch[0]  # the count of lapses of the store that gave its tickets


class Run(Struct, eq=False):
    """One call of the handler, or a series of them. Each stage fills in its part.

    A series has a call for each job. It spares the stages their work for each message, and is cut
    wherever its calls fare differently.
    """

    jobs: list[Job]
    is_series: bool = False
    is_isolated: bool = False  # it may end its process, and so gets one to itself
    group: str | None = None
    lease: Lease | None = None
    tickets: Sequence[tuple[Job, Claim, Ticket]] = ()  # for each job that has a key

    sent: float = 0.0
    began: float = 0.0
    ended: float = 0.0
    was_cut: bool = False  # it had begun when it was returned
    must_split: bool = False  # one of its jobs ended its process
    report: Any = None
    failures: dict[Job, Failure] | None = None
    is_forgiven: bool = False  # a breaker blames the downstream for its failures

    # For each job with a key: the stamp for its retry, whether it must run again, and whether the
    # store had forgotten the run.
    endings: dict[Job, tuple[Stamp, bool, bool]] | None = None

    @property
    def calls(self) -> int:
        return len(self.jobs) if self.is_series else 1

    def cut(self, calls: int) -> "Run":
        """Keep so many calls of a series, and return the rest."""
        rest = Run(self.jobs[calls:], is_series=True, lease=self.lease, sent=self.sent)
        self.jobs = self.jobs[:calls]
        if self.tickets:
            kept = len([job for job in self.jobs if job.claim is not None])
            self.tickets, rest.tickets = self.tickets[:kept], self.tickets[kept:]
        return rest

    def split(self) -> list["Run"]:
        """A run for each call of a series."""
        tickets = {each[0]: [each] for each in self.tickets}
        return [
            Run([job], lease=self.lease, tickets=tickets.get(job, ()), sent=self.sent)
            for job in self.jobs
        ]

    def again(self, jobs: list[Job] | None = None) -> "Run":
        """A new run, of all these jobs or of some."""
        return Run(self.jobs if jobs is None else jobs, self.is_series, self.is_isolated)


def count_calls(runs: Iterable[Run]) -> int:
    return sum([run.calls for run in runs])
