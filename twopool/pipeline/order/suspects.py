"""Finding the message that kills an ordered route's whole worker, without leaving its order."""

from twopool.clock import Clock
from twopool.headers import QueueRole
from twopool.pipeline.job import Job
from twopool.pipeline.quarantine import CALM, Quarantine
from twopool.pipeline.spec import PoolSpec
from twopool.policy.admission import admit
from twopool.policy.moves import Move

# More than on other routes, since each change of owner returns all that it held.
RETURNS_TO_SUSPECT = 5
HEAD_START = 0.1  # seconds


class Suspects:
    """Only for a term that follows a crash. A job is judged in its turn, and its key waits."""

    def __init__(self, spec: PoolSpec, quarantine: Quarantine, clock: Clock) -> None:
        self._key = spec.names.key(spec.name, QueueRole.SUSPECT)
        self._quarantine = quarantine
        self._clock = clock
        self._moved_at: dict[str, float] = {}  # by key
        quarantine.stir()

    def is_just_back(self, job: Job) -> bool:
        """True once. Its original's ack needs a head start, or a crash would bring both back."""
        moved_at = self._moved_at.pop(job.sequence.name, None)
        return moved_at is not None and self._clock.monotonic() - moved_at < CALM

    def judge(self, job: Job) -> Move | None:
        """The move to make in place of running it."""
        if (envelope := job.envelope) is None:
            return None
        is_suspect = job.delivery.routing_key == self._key
        if not (is_suspect or envelope.returns >= RETURNS_TO_SUSPECT or envelope.headers.crashes):
            return None
        envelope.headers = job.headers
        role = QueueRole.SUSPECT if is_suspect else QueueRole.SECONDARY
        verdict = admit(envelope, role, self._clock.unix_ms())
        if isinstance(verdict, Move):
            if verdict.role is QueueRole.SUSPECT:
                self._moved_at[job.sequence.name] = self._clock.monotonic()
            return verdict
        envelope.headers = verdict
        return self._quarantine.turn_away(job, verdict)
