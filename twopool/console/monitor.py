"""Reading depths and workers again and again, once for all open pages. It takes no message."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextvars import Context

from twopool.config import Config, Settings
from twopool.console.jobs import Job, Progress
from twopool.errors import TwopoolError
from twopool.operate.history import History
from twopool.operate.live import LiveNamespace, open_namespace
from twopool.operate.problems import Problem, find_problems
from twopool.operate.status import Status, read_status
from twopool.topology.drift import Drift
from twopool.waits import until_set

log = logging.getLogger("twopool.console")

WATCHED_PAUSE, UNWATCHED_PAUSE = 2, 15
WATCHED_FOR = 30  # seconds after a request
REST = 2  # a large namespace is left alone for this many times as long as a reading took
PATIENCE = 60
LATE = 6  # seconds past its time at which a reading no longer counts as live
SURVEY_EVERY = 60


class Monitor:
    """The latest reading, and whether it can still be believed."""

    def __init__(
        self, settings: Settings, config: Config, history: History, each_turn: Callable[[], None]
    ) -> None:
        self.status: Status | None = None
        self.read_at: float | None = None
        self.fault: str | None = None
        self.problems: list[Problem] = []
        self.surveyed: Job[Drift] | None = None  # the last that ended
        self._surveying: Job[Drift] | None = None
        self._settings, self._config, self._history = settings, config, history
        self._each_turn = each_turn
        self._task: asyncio.Task[None] | None = None
        self._watched_until = self._woken_at = self._took = 0.0
        self._readers: list[asyncio.Event] = []  # who wait for the reading under way
        self._next_readers: list[asyncio.Event] = []

    @property
    def is_live(self) -> bool:
        if self.read_at is None or self.fault:
            return False
        return time.time() - self.read_at < WATCHED_PAUSE + (REST + 2) * self._took + LATE

    @property
    def is_catching_up(self) -> bool:
        """Someone has just begun to look, and the reading for them is under way."""
        return not (self.is_live or self.fault) and time.monotonic() < self._woken_at + LATE

    def start(self) -> None:
        if self._task is None or self._task.done():
            self._wanted = asyncio.Event()
            self._task = asyncio.create_task(self._run(), context=Context())

    def watch(self) -> None:
        """Someone is looking."""
        self.start()
        if time.monotonic() > self._watched_until:
            self._wanted.set()
            self._woken_at = time.monotonic()
        self._watched_until = time.monotonic() + WATCHED_FOR

    async def catch_up(self, seconds: float) -> bool:
        """After a change: whether a reading that began after it ends in this time."""
        self._next_readers.append(read := asyncio.Event())
        self._wanted.set()
        await until_set(read, seconds)
        return read.is_set() and self.is_live

    def survey(self, older_than: float) -> Job[Drift]:
        """The survey that is running, or a new one if the last is too old."""

        async def work(job: Job[Drift]) -> Drift:
            try:
                async with open_namespace(self._settings, self._config, job) as live:
                    return await live.survey()
            finally:
                self.surveyed = job

        last = self._surveying
        if last is None or (last.ended and time.time() - last.ended > older_than):
            last = self._surveying = Job(work)
        return last

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._surveying:
            await self._surveying.cancel()

    async def _run(self) -> None:
        while True:
            try:
                async with open_namespace(self._settings, self._config, Progress()) as live:
                    while True:
                        await self._read(live)
                        await self._rest()
            except (TwopoolError, TimeoutError) as fault:
                self._fail(str(fault) or f"the broker did not answer in {PATIENCE} s")
            except Exception as fault:
                log.exception("the console could not read the status")
                self._fail(f"the console met a {type(fault).__name__}; its log has the details")
            await self._rest()

    async def _read(self, live: LiveNamespace) -> None:
        began = time.monotonic()
        async with asyncio.timeout(PATIENCE):
            status = await read_status(live, series=True)
        self.status, self.read_at, self.fault = status, time.time(), None
        self._history.add(self.read_at, status)
        drift = self.surveyed.result if self.surveyed else None
        self.problems = find_problems(status, self._history, drift)
        self._took = time.monotonic() - began
        if began < self._watched_until:
            self.survey(SURVEY_EVERY)

    def _fail(self, fault: str) -> None:
        if fault != self.fault:
            log.warning("the console has no live numbers: %s", fault)
        self.fault = fault
        self._history.add_gap(time.time())

    async def _rest(self) -> None:
        self._each_turn()
        for read in self._readers:
            read.set()
        is_watched = time.monotonic() < self._watched_until
        pause = max(WATCHED_PAUSE if is_watched else UNWATCHED_PAUSE, REST * self._took)
        await until_set(self._wanted, pause)
        self._wanted.clear()
        self._readers, self._next_readers = self._next_readers, []
