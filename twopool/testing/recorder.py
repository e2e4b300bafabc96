"""Standing between an executor and the handlers, to note each run and to inject faults."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from twopool.config import Config
from twopool.executors.base import RunnerId
from twopool.executors.calls import AsyncFunction
from twopool.handler import finish
from twopool.message import Message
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
    """Its `wrap` goes around every handler and hook, so that the clock waits for real work."""

    def __init__(self, loop: VirtualLoop, config: Config) -> None:
        self.runs: list[Run] = []
        self.faults: dict[str, deque[Fault]] = defaultdict(deque)  # for each route's next runs
        self._loop = loop
        self._config = config

    def wrap(self, runner: RunnerId | None, function: AsyncFunction) -> AsyncFunction:
        async def finished(given: Any) -> None:
            await finish(await function(given))

        watched = partial(self._loop.watch, finished)
        return watched if runner is None else partial(self._run, runner, watched)

    async def _run(self, runner: RunnerId, call: AsyncFunction, given: Any) -> None:
        messages = list(given) if isinstance(given, list) else [given]
        run = Run(runner.route, runner.pool.value, self._loop.time(), messages)
        self.runs.append(run)
        faults, timeout = self.faults[run.route], self._config.routes[run.route].timeout
        fault = faults.popleft() if faults else None
        try:
            if fault is None or fault.after_handler:
                await call(given)
            if fault is not None:
                fault.strike()
            run.error = next((each.failure for each in messages if each.failure), None)
        except BaseException as error:
            run.error = error
            raise
        finally:
            run.ended = self._loop.time()
            if run.ended - timeout >= run.at:
                run.error = TimeoutError(f"the handler took longer than {timeout:g} s")
            elif run.error is not None:  # the executor drops it, and a test may want it
                self._loop.call_soon(run.error.with_traceback, run.error.__traceback__)
