"""What every contestant's handlers and publishers do, so that all do the same."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from bench.job import Job, Payload, payload
from bench.probe import DONE, FAILED, OUTAGE, Probe

IN_FLIGHT = 250
HANG_SECONDS = 3600
BURN_SECONDS = 0.2
SLOW_SECONDS = 3

job = Job.from_environment()
probe = Probe(job.folder)


class DownstreamError(Exception):
    pass


def _has_failed(data: Payload) -> bool:
    number = int(data["id"])
    before, probe.has_failed[number] = probe.has_failed[number], 1
    return bool(before)


def _begin(data: Payload) -> tuple[float, bool]:  # noqa: C901
    """How long this run takes, and whether it then succeeds."""
    if probe.shared[OUTAGE]:
        return job.timeout + 0.01, False
    match data["do"]:
        case "timed":
            probe.record_wait(int(data["sent"]))
        case "fail":
            return job.work_seconds, False
        case "fail-at-once":
            return 0, False
        case "fail-once":
            return 0, _has_failed(data)
        case "timed-retry":
            if not _has_failed(data):
                return 0, False
            probe.record_wait(int(data["sent"]))
        case "slow":
            return SLOW_SECONDS, True
        case "burn":
            until = time.thread_time() + BURN_SECONDS
            while time.thread_time() < until:
                sum(range(1000))
            return 0, False
        case "hang":
            return HANG_SECONDS, False
    return job.work_seconds, True


def _end(succeeds: bool) -> None:
    probe.cells[DONE if succeeds else FAILED] += 1
    if not succeeds:
        raise DownstreamError("the downstream is broken")


def _scripted(data: Payload) -> None:
    seconds, succeeds = _begin(data)
    if seconds:
        time.sleep(seconds)
    _end(succeeds)


async def _scripted_async(data: Payload) -> None:
    seconds, succeeds = _begin(data)
    began = time.monotonic_ns()
    if seconds:
        await asyncio.sleep(seconds)
    if data["do"] == "logged":
        probe.record_run(data["customer"], began)
    _end(succeeds)


def _empty(data: object) -> None:
    probe.cells[DONE] += 1


async def _empty_async(data: object) -> None:
    probe.cells[DONE] += 1


handle = _scripted if job.handler == "scripted" else _empty
handle_async = _scripted_async if job.handler == "scripted" else _empty_async


def keep_publishing(send: Callable[[Payload], object]) -> None:
    data = payload(job.size)
    while True:
        send(data)
        probe.cells[DONE] += 1


async def keep_publishing_async(send: Callable[[Payload], Awaitable[object]]) -> None:
    data = payload(job.size)

    async def one_after_another() -> None:
        while True:
            await send(data)
            probe.cells[DONE] += 1

    await asyncio.gather(*(one_after_another() for _ in range(IN_FLIGHT)))
