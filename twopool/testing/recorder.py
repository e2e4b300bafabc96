"""Standing between a pool and its handler, to note each run and to inject faults."""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from twopool.runtime.pool import Pool
from twopool.runtime.site import Site
from twopool.testing.records import Run
from twopool.testing.virtual import VirtualLoop


class Fault(NamedTuple):
    """What happens in one run. `strike` may raise."""

    strike: Callable[[], None]
    after_handler: bool


class Recorder:
    def __init__(self, loop: VirtualLoop) -> None:
        self.runs: list[Run] = []
        self.faults: dict[str, deque[Fault]] = defaultdict(deque)  # for each route's next runs
        self._loop = loop

    def attach(self, pool: Pool) -> None:
        pool.runner.call = partial(self._run, pool.site, pool.runner.call)

    async def _run(self, site: Site, call: Callable[[Any], Awaitable[object]], given: Any) -> None:
        messages = list(given) if site.handler.batch else [given]
        run = Run(site.name, site.pool.value, self._loop.time(), messages)
        self.runs.append(run)
        fault = self.faults[site.name].popleft() if self.faults[site.name] else None
        try:
            if fault is None or fault.after_handler:
                with self._loop.watching():
                    await call(given)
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
