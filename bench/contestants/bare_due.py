"""The bare socket on twopool's own ladder and queues, a process for each route. It only takes what
falls due, so all lateness is the broker's."""

import re

from bench.bare import BareClient
from bench.contestants.twopool import sample
from bench.work import job, probe
from twopool.headers import QueueRole
from twopool.topology.names import Names

__all__ = ["sample", "work"]

TIMED = re.compile(rb'"sent":"(\d+)"')


def work(route: str) -> None:
    record_waits(Names("bench").queue(route, QueueRole.SECONDARY))


def record_waits(queue: str) -> None:
    for _, frames in BareClient(job.url).drain(queue, prefetch=1000):
        for sent in TIMED.findall(frames):
            probe.record_wait(int(sent))
