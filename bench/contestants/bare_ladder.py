"""The bare socket on twopool's own queues, a process for each pool. For each message it publishes
twopool's copy, made once, to the ladder. So the broker does the same work as for twopool."""

from itertools import cycle, islice

from bench.bare import BareClient
from bench.contestants.twopool import sample
from bench.job import encode, payload
from bench.probe import DONE, FAILED
from bench.work import DownstreamError, job, probe
from twopool.clock import Clock
from twopool.config import Schedule
from twopool.envelope import Envelope
from twopool.headers import Mark, QueueRole
from twopool.policy.ladder import LAST_HOPS
from twopool.policy.retry import Failure, after_failure
from twopool.publisher.draft import Draft
from twopool.topology.names import Names
from twopool.wire import frames

__all__ = ["sample", "work"]

NAMES, ROUTE = Names("bench"), job.route_names[0]


def failed_copy(schedule: Schedule, last: Mark) -> bytes:
    _, (exchange, key, properties, _) = Draft(NAMES, ROUTE, {}, Clock()).message(payload(job.size))
    address, body = frames.address(exchange, key), encode(payload(job.size))
    envelope = Envelope.open(frames.Delivery(1, False, address, properties, body))
    failure = Failure.of(DownstreamError("the downstream is broken"))
    move = after_failure(envelope.headers, failure, schedule, Clock().unix_ms(), 0)
    exchange, key, marks = NAMES.target(ROUTE, move.role, move.delay_ms, last)
    sealed = envelope.seal(move.headers, marks, (NAMES.namespace, ROUTE))
    return frames.publish(1, frames.address(exchange, key), *sealed, frames.FRAME_MAX)


def work(pool: str) -> None:
    client, cells = BareClient(job.url), probe.cells
    copies = cycle([failed_copy(Schedule(), last) for last in LAST_HOPS])
    for total, _ in client.drain(NAMES.queue(ROUTE, QueueRole(pool)), job.prefetch()):
        if pool == "secondary":
            cells[DONE] = total
        elif failed := total - cells[FAILED]:
            client.publish(b"".join(islice(copies, failed)), failed)
            cells[FAILED] = total
