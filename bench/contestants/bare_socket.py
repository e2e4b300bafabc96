"""Not a library, but the limit: a blocking socket that counts frames and acknowledges them in bulk,
with a prefetch of 1,000. It decodes nothing and runs no handler. For a retry it publishes a
ready-made copy to one TTL queue, with no headers, and does not wait for the confirm."""

from itertools import repeat

from bench.bare import BareClient, Sample
from bench.contestants import recipe
from bench.job import Letter, encode, payload
from bench.probe import DONE, FAILED
from bench.work import IN_FLIGHT, job, probe
from twopool.clock import Clock
from twopool.publisher.draft import Draft
from twopool.topology.names import Names
from twopool.wire import frames as wire

QUEUE = "bare"
QUORUM = {"x-queue-type": "quorum"}
PERSISTENT = b"\x10\x00\x02"

cells = probe.cells
client = BareClient(job.url)
retries = job.handler == "scripted"
for name, arguments in (recipe.queues(QUEUE) if retries else {QUEUE: QUORUM}).items():
    client.declare(name, arguments)
body = encode(payload(job.size))
plain = Sample(QUEUE, "", QUEUE, PERSISTENT, body).encoder()(body)


def work(pool: str) -> None:
    copy = Sample(QUEUE, "", recipe.queue_for(QUEUE, "scheduled"), PERSISTENT, body).encoder()(body)
    for total, frames in client.drain(QUEUE, job.prefetch()):
        cells[DONE] = cells[DONE] + frames.count(b"x-first-death-queue") if retries else total
        if (failed := total - cells[DONE] - cells[FAILED]) > 0:
            client.publish(copy * failed, failed)
            cells[FAILED] += failed


def sample(letter: Letter) -> None:
    client.fill([_as_twopool_sends_it() if job.same_message else plain])


def _as_twopool_sends_it() -> bytes:
    """Mandatory, through an exchange, and with an id, a content type and a header."""
    client.bind(QUEUE, QUEUE)
    _, sealed = Draft(Names(QUEUE), QUEUE, {}, Clock()).message(payload(job.size))
    return wire.publish(1, wire.address(*sealed[:2]), *sealed[2:], wire.FRAME_MAX)


def publish() -> None:
    message = _as_twopool_sends_it() if job.same_message else plain
    while job.publisher == "sync":
        client.publish(message)
        client.await_confirms()
        cells[DONE] += 1
    half = IN_FLIGHT // 2
    client.publish(message * half, half)
    for chunk in repeat(message * half):
        client.publish(chunk, half)
        client.await_confirms(leave=half)
        cells[DONE] += half
