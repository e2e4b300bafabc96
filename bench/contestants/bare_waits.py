"""The bare socket on twopool's own queues, a process for each pool. It times fresh messages as it
reads them. In `storm` it sends each retry back through the ladder, as few at a time as twopool."""

from bench.bare import BareClient
from bench.contestants.bare_due import record_waits
from bench.contestants.bare_ladder import NAMES, ROUTE, failed_copy
from bench.contestants.twopool import sample
from bench.probe import FAILED
from bench.work import job, probe
from twopool.config import Schedule
from twopool.headers import QueueRole

__all__ = ["sample", "work"]

PREFETCH = 5  # the secondary pool's four slots, and one more


def work(pool: str) -> None:
    queue = NAMES.queue(ROUTE, QueueRole(pool))
    if pool == "primary":
        record_waits(queue)
    sender, cells = BareClient(job.url), probe.cells
    copy = failed_copy(Schedule(first=job.delay))
    for total, _ in BareClient(job.url).drain(queue, PREFETCH):
        if failed := total - cells[FAILED]:
            sender.publish(copy * failed, failed)
            sender.await_confirms()
            cells[FAILED] = total
