"""Not a library, but the limit: a blocking socket that counts frames and acknowledges them in bulk,
with a prefetch of 1,000. It decodes nothing and runs no handler."""

from itertools import repeat

from bench.bare import BareClient, Sample
from bench.job import Letter, encode, payload
from bench.probe import DONE
from bench.work import IN_FLIGHT, cells, job

QUEUE = "bare"
PERSISTENT = b"\x10\x00\x02"

client = BareClient(job.url)
client.declare(QUEUE)
body = encode(payload(job.size))
message = Sample(QUEUE, "", QUEUE, PERSISTENT, body).encoder()(body)


def work(pool: str) -> None:
    for total in client.drain(QUEUE, job.prefetch()):
        cells[DONE] = total


def sample(letter: Letter) -> None:
    client.fill([message])


def publish() -> None:
    half = IN_FLIGHT // 2
    client.publish(message * half, half)
    for chunk in repeat(message * half):
        client.publish(chunk, half)
        client.await_confirms(leave=half)
        cells[DONE] += half
