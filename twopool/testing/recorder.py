"""Standing between a pool and its handler, to note each run and to inject faults."""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from twopool.handler import finish
from twopool.message import Message
from twopool.runtime.site import Site
from twopool.runtime.worker import Worker
from twopool.testing.virtual import VirtualLoop


@dataclass
class Run:
    """One call of a handler. Times are virtual seconds since the harness was made."""

    route: str
    pool: str
    at: float
    messages: list[Message[Any]]
    ended: float | None = None
    error: BaseException | None = None
    """What the handler raised, or else the first error given to `message.fail`."""

    @property
    def message(self) -> Message[Any]:
        """The only one. For a batch, see `messages`."""
        (message,) = self.messages
        return message

    @property
    def succeeded(self) -> bool:
        return self.ended is not None and self.error is None


class Fault(NamedTuple):
    """What happens in one run. `strike` may raise."""

    strike: Callable[[], None]
    after_handler: bool


class Recorder:
    def __init__(self, loop: VirtualLoop) -> None:
        self.runs: list[Run] = []
        self.faults: dict[str, deque[Fault]] = defaultdict(deque)  # for each route's next runs
        self._loop = loop

    def attach(self, worker: Worker) -> None:
        for pool in worker.pools:
            pool.runner.call = partial(self._run, pool.site, pool.runner.call)
        hooks: Any = worker.park_hooks
        hooks._call = partial(self._loop.watch, hooks._call)

    async def _run(self, site: Site, call: Callable[[Any], Awaitable[object]], given: Any) -> None:
        messages = list(given) if site.handler.batch else [given]
        run = Run(site.name, site.pool.value, self._loop.time(), messages)
        self.runs.append(run)
        fault = self.faults[site.name].popleft() if self.faults[site.name] else None
        try:
            if fault is None or fault.after_handler:
                await self._loop.watch(finish, await self._loop.watch(call, given))
            if fault is not None:
                fault.strike()
            run.error = next((each.failure for each in messages if each.failure), None)
        except BaseException as error:
            run.error = error
            raise
        finally:
            run.ended = self._loop.time()
            if run.ended - site.route.timeout >= run.at:
                run.error = TimeoutError(f"the handler took longer than {site.route.timeout:g} s")
