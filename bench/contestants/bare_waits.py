"""The bare socket on twopool's own queues, a process for each pool. It times fresh messages as it
reads them. In `storm` it sends each retry back through the ladder, as few at a time as twopool."""

import re

from bench.bare import BareClient
from bench.contestants.bare_ladder import NAMES, ROUTE, failed_copy
from bench.contestants.twopool import sample
from bench.probe import FAILED
from bench.work import job, probe
from twopool.config import Schedule
from twopool.headers import Mark, QueueRole

__all__ = ["sample", "work"]

PREFETCH = 5  # the secondary pool's four slots, and one more
TIMED = re.compile(rb'"sent":"(\d+)"')


def work(pool: str) -> None:
    run = _record_waits if pool == "primary" else _fail_each
    run(NAMES.queue(ROUTE, QueueRole(pool)))


def _record_waits(queue: str) -> None:
    for _, frames in BareClient(job.url).drain(queue, prefetch=1000):
        for sent in TIMED.findall(frames):
            probe.record_wait(int(sent))


def _fail_each(queue: str) -> None:
    sender, cells = BareClient(job.url), probe.cells
    copy = failed_copy(Schedule(first=job.delay), Mark.LAST)
    for total, _ in BareClient(job.url).drain(queue, PREFETCH):
        if failed := total - cells[FAILED]:
            sender.publish(copy * failed, failed)
            sender.await_confirms()
            cells[FAILED] = total
