"""Recording a live trace of a route, or of any exchange."""

import asyncio
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from twopool.analyze.recorder import Recorder
from twopool.analyze.tap import Tap, refuse_if_it_diverts
from twopool.analyze.trace import Heading, Trace
from twopool.broker.management import Management, NoManagement
from twopool.broker.rabbit import Rabbit
from twopool.config import Bind, Config, Kind, Route, Settings
from twopool.errors import BrokerError
from twopool.headers import QueueRole
from twopool.operate.live import Progress
from twopool.topology.names import Names


@dataclass(frozen=True)
class Subject:
    """What to listen to. Of a bare exchange, no settings are known."""

    binds: Sequence[Bind]
    heading: Heading
    settings: Route | None = None

    @classmethod
    def route(cls, config: Config, name: str, kind: Kind | None, by: Sequence[str]) -> Self:
        """The route's kind counts only where it is written: the default would be a guess."""
        route, names = config.route(name), Names(config.namespace)
        kind = kind or (route.kind if "kind" in route.model_fields_set else None)
        by = by or (route.dedup.key if route.dedup else ())
        own = Bind(exchange=names.exchange, key=names.key(name, QueueRole.PRIMARY))
        return cls([own, *route.bind], _heading(f"route {name}", name, kind, by), route)

    @classmethod
    def exchange(cls, bind: Bind, kind: Kind | None, by: Sequence[str]) -> Self:
        return cls([bind], _heading(f"exchange {bind.exchange}, key {bind.key}", None, kind, by))


def _heading(source: str, route: str | None, kind: Kind | None, by: Sequence[str]) -> Heading:
    facts = {"source": source, "route": route, "kind": kind, "by": by}
    return Heading.model_validate({"version": 1, "seconds": 0, "messages": 0, **facts})


async def capture(
    settings: Settings,
    subject: Subject,
    seconds: float,
    progress: Progress,
    stop: asyncio.Event | None = None,
) -> Trace:
    """`stop` ends it early. Without one, Ctrl-C does."""
    async with Rabbit(settings.urls).session("analyze") as session:
        for bind in subject.binds:
            if not await session.has_exchange(bind.exchange):
                raise BrokerError(f"there is no exchange {bind.exchange!r} to listen to")
        await asyncio.to_thread(_check, Management.of(settings), subject.binds, progress)
        tap = Tap(session, Recorder(subject.heading, subject.settings), progress)
        if stop is None:
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, tap.stop.set)
        else:
            tap.stop = stop
        return await tap.listen(subject.binds, seconds)


def _check(management: Management, binds: Sequence[Bind], progress: Progress) -> None:
    try:
        for bind in binds:
            refuse_if_it_diverts(management, bind)
    except NoManagement as fault:
        progress.step(f"not checked: exchange types and alternate exchanges, because {fault}")
