"""Asking the running workers about themselves."""

import asyncio
import json
import secrets
from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter

from twopool.broker.port import Binding
from twopool.errors import Rejected, TopologyError, Unavailable, Unroutable
from twopool.fleet.peers import news
from twopool.fleet.reports import QUESTION, WorkerReport
from twopool.fleet.trouble import explain
from twopool.operate.live import LiveNamespace
from twopool.wire.frames import Delivery

ANSWER_SECONDS = 2

_REPORT = TypeAdapter(WorkerReport)


@dataclass(frozen=True)
class Fleet:
    workers: list[WorkerReport]
    silent: int  # connected to the broker, but gave no answer in time


async def read_fleet(live: LiveNamespace, *, series: bool = False) -> Fleet:
    """It returns as soon as every worker has answered. `series` asks for their metrics too."""
    try:
        _, expected = await live.session.count(live.names.workers)
        reports = await _ask(live, expected, series) if expected else []
    except Rejected as refusal:
        if refusal.code == 404:
            raise TopologyError("the queue of workers is missing: run `twopool declare`") from None
        advice = explain(refusal, live.names) or refusal
        raise Rejected(f"this user may not ask the workers: {advice}", refusal.code) from None
    reports.sort(key=lambda report: (report.host, report.pid, report.id))
    return Fleet(reports, max(expected - len(reports), 0))


async def _ask(live: LiveNamespace, expected: int, series: bool) -> list[WorkerReport]:
    names, asker = live.names, secrets.token_hex(6)
    reports: dict[str, WorkerReport] = {}
    complete = asyncio.Event()

    def receive(deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            with suppress(ValueError, RecursionError):
                report = _REPORT.validate_python(json.loads(delivery.body))  # which takes any text
                reports[report.id] = report
        if len(reports) >= expected:
            complete.set()

    if (inbox := await live.session.try_lock(names.inbox(asker))) is None:
        raise Unavailable("the broker gave no queue for the workers' answers")
    try:
        inbox.receiver = receive
        await live.session.declare(Binding(names.answers, names.inbox(asker), asker))
        with suppress(TimeoutError, Unroutable):
            async with asyncio.timeout(ANSWER_SECONDS):
                await live.sender.send(*news(names, QUESTION, asker, {"series": series}))
                await complete.wait()
    finally:
        await inbox.release()
    return list(reports.values())
