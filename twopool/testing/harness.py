"""`Harness`: an app's real worker, on a broker in memory and a virtual clock."""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, Self, TypeVar, Unpack

from pydantic_core import to_json

from twopool.app import App
from twopool.broker.port import Exchange
from twopool.clock import Clock
from twopool.config import Config, Settings, parse_duration
from twopool.envelope import Envelope
from twopool.errors import ConfigError, TwopoolError, seconds
from twopool.executors.hooks import Parked
from twopool.executors.local import LocalExecutors
from twopool.fleet.pauses import PauseList, PauseRecord
from twopool.fleet.records import Records
from twopool.headers import QueueRole, Reason
from twopool.message import Message
from twopool.pipeline.consume import Pause
from twopool.pipeline.pool import Pool
from twopool.policy.cancels import sending_of
from twopool.publisher import Options
from twopool.publisher.cancel import MessageId
from twopool.publisher.stand_in import standing_in
from twopool.testing.driver import Driver
from twopool.testing.memory import MemoryBroker
from twopool.testing.memory.cancels import MemoryCancels
from twopool.testing.memory.stored import StoredMessage
from twopool.testing.recorder import Fault, Recorder, Run
from twopool.testing.virtual import VirtualLoop
from twopool.topology import plan
from twopool.topology.names import STOPPED, Names, journal
from twopool.wire import tables
from twopool.wire.properties import Properties
from twopool.worker import worker

T = TypeVar("T")

_open = threading.Lock()


class Harness:
    """Use it in a `with` block. Handlers run only while one of its methods is being called.

    While it is open, every `App` and `Publisher` in the process publishes to it. `patience` is how
    many real seconds the clock stands still for a handler that waits for a thread or a socket.
    The clock starts at `now`, or else at the real time.
    """

    def __init__(
        self,
        app: App,
        *,
        routes: Iterable[str] = (),
        patience: float = 5,
        now: datetime | None = None,
    ) -> None:
        if now is not None and now.utcoffset() is None:
            raise ConfigError(f"now={now.isoformat()} has no time zone, so it is ambiguous")
        self.app = app
        self._routes = list(routes)
        self._names = Names(app.config.namespace)
        self._serving: asyncio.Task[None] | None = None
        self._loop = loop = VirtualLoop(seconds("patience", patience))
        self._driver = Driver(loop)
        self._recorder = Recorder(loop, app.config)
        self._epoch_ms = int(now.timestamp() if now else time.time()) * 1000
        self._clock = Clock(loop.time, lambda: (self._epoch_ms + loop.ms) / 1000)
        self._cancels = MemoryCancels(self._clock.unix_ms, self._was_cancelled)
        self.broker = MemoryBroker(loop, self._clock)

    def __enter__(self) -> Self:
        if not _open.acquire(blocking=False):
            raise ConfigError("another harness is open: close that one first")
        with ExitStack() as stack:
            stack.callback(_open.release)
            stack.enter_context(standing_in(self.broker, self._clock, self._cancels))
            stack.enter_context(self._driver)
            self._entered = stack.enter_context(ExitStack())
            stack.callback(self.stop)
            self.declare(self.app.config)
            self.start()
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    # Putting messages in. Each call also runs all that can run without time passing.

    def publish(self, route: str, data: object, **options: Unpack[Options]) -> str:
        return self._call(lambda: self.app.publish(route, data, **options))

    def publish_many(self, route: str, items: Iterable[object], **options: Unpack[Options]) -> int:
        return self._call(lambda: self.app.publish_many(route, items, **options))

    def send(
        self, exchange: str, key: str, data: object, *, headers: Mapping[str, Any] | None = None
    ) -> None:
        """Publish as another program would, such as to an exchange that a route binds."""
        properties = Properties({}, tables.entries_of(headers or {})).encode()
        body = data if isinstance(data, bytes) else to_json(data)
        self._call(lambda: self.broker.sender("test").send(exchange, key, properties, body))

    def cancel(self, route: str, message_id: MessageId) -> None:
        self._call(lambda: self.app.cancel(route, message_id))

    # What an operator does.

    def pause(
        self,
        route: str,
        *,
        pool: str | None = None,
        group: str | None = None,
        span: float | str | timedelta | None = None,
    ) -> None:
        """As `twopool pause`, with `span` for `--for`."""
        now = self._clock.unix_ms()
        until = None if span is None else now + _milliseconds(span)
        pause = PauseRecord(route, pool, group, now, until, "the test")
        pause.check(self.app.config)
        self._change_pauses(lambda pauses: pauses.add(pause))

    def resume(self, route: str, *, pool: str | None = None, group: str | None = None) -> None:
        PauseRecord(route, pool, group).check(self.app.config)
        self._change_pauses(lambda pauses: pauses.lift(route, pool, group))

    # Moving time on.

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self._clock.wall(), UTC)

    @property
    def elapsed(self) -> float:
        return self._loop.time()

    def advance(self, span: float | str | timedelta = 0) -> None:
        """Move the clock on by seconds, or by text such as "1h30m", and run what falls due."""
        self._run_until(lambda: False, self._loop.ms + _milliseconds(span))

    def drain(self, most_runs: int = 10_000) -> None:
        """Move the clock on until every message has succeeded, been folded or been parked."""
        limit = len(self.runs) + most_runs
        self._run_until(lambda: len(self.runs) > limit or self._is_drained())
        if len(self.runs) > limit:
            raise TwopoolError(
                f"messages remain after {most_runs} runs, the last of route {self.runs[-1].route}: "
                "use advance() if they never end, or else raise most_runs="
            )

    # Looking.

    @property
    def runs(self) -> list[Run]:
        """Every call of a handler so far, in the order they began."""
        return self._recorder.runs

    def parked(self, route: str) -> list[Parked]:
        messages = self.messages(self._queue(route, QueueRole.PARKED))
        noted = ((message, message.envelope.headers) for message in messages)
        return [Parked(route, m, Reason(str(n.reason)), n.error, n.attempts or 0) for m, n in noted]

    def waiting(self, route: str) -> list[Message[Any]]:
        """The route's retries and scheduled messages that are not due yet, soonest first."""
        self.app.config.route(route)
        self.advance()
        levels = (self.broker.queues[name] for name in self._names.ladder_queues)
        found = [_message(each) for level in levels for each in level.ready if each.key == route]
        found = [message for message in found if not self._is_cancelled(route, message)]
        return sorted(found, key=lambda message: message.envelope.headers.due or 0)

    def messages(self, queue: str) -> list[Message[Any]]:
        """What lies in the queue of this full name, leaving out what a worker holds."""
        self.advance()
        if queue not in self.broker.queues:
            raise ConfigError(f"no queue {queue!r}: a name is NAMESPACE.ROUTE.primary or the like")
        return [_message(stored) for stored in self.broker.queues[queue].ready]

    # Making things go wrong.

    def fail(
        self, route: str, error: Exception | None = None, *, times: int = 1, after: bool = False
    ) -> None:
        """The route's next runs raise `error`: in place of the handler, or `after` it returns."""

        def strike() -> None:
            raise error or RuntimeError("a failure that the test injected")

        self._inject(route, Fault(strike, after), times)

    def redeliver(self, route: str, *, times: int = 1) -> None:
        """The route's next runs succeed, but the channel is lost before they are acknowledged."""

        def strike() -> None:
            for role in QueueRole:
                self.broker.queues[self._queue(route, role)].cut_off_consumers()

        self._inject(route, Fault(strike, after_handler=True), times)

    def stop(self) -> None:
        """Stop the worker as SIGTERM does. Messages then gather in their queues."""
        if serving := self._serving:
            self._serving = None
            self._loop.watched.add(serving)
            serving.cancel()
            self._driver.run_until(serving.done)
            if not serving.cancelled():
                serving.result()

    def start(self) -> None:
        """Start a new worker, which enters the lifespan again and remembers nothing."""
        self.stop()
        self._worker = started = self._driver.call(self._new_worker)
        self._serving = serving = self._loop.create_task(started.run())
        self._loop.watched.add(serving)
        self._run_until(lambda: bool(started.pools))
        self._loop.watched.discard(serving)
        self.advance()

    # The harness's own event loop, and its broker.

    def call(self, work: Awaitable[T]) -> T:
        """Await something in the loop that the handlers run in."""
        return self._call(lambda: work)

    def enter(self, resource: AbstractAsyncContextManager[T]) -> T:
        """Enter it in that loop. It is left when the harness closes, after the worker stops."""
        value = self._call(resource.__aenter__)
        self._entered.callback(self._driver.call, lambda: resource.__aexit__(None, None, None))
        return value

    def declare(self, config: Config) -> None:
        """Add a namespace's queues, such as those of a service that the handlers publish to."""

        async def declare() -> None:
            for item in (*_bound_exchanges(config), *plan.everything(config)):
                if not (isinstance(item, Exchange) and item.name in self.broker.routing.exchanges):
                    self.broker.declare(item)

        self._call(declare)

    async def _new_worker(self) -> worker.Worker:
        settings = Settings.model_construct()  # no server of the environment's is reached
        application = replace(self.app.application(self._routes), settings=settings)
        # A watchdog would take the rests between calls for a blocked loop.
        self._executors = LocalExecutors(
            application, self._clock, watchdog=None, wrap=self._recorder.wrap
        )
        outside = (settings, self.broker, self._clock, self._executors)
        return worker.Worker(
            application.config, *outside, worker.Options(is_alone=True), self._cancels
        )

    def _change_pauses(self, change: Callable[[PauseList], Awaitable[object]]) -> None:
        async def work() -> None:
            session, sender = self.broker.session("test"), self.broker.sender("test")
            async with Records(session, sender, self._names.pauses).turn() as turn:
                await change(pauses := PauseList(turn, self._clock.unix_ms()))
            if self._serving is not None:
                self._worker.control.pausing.follow(pauses.stored)

        self._call(work)

    def _was_cancelled(self, route: str) -> None:
        self._epoch_ms += 1
        if self._serving is not None:
            self._worker.control.cancelling.routes.add(route)

    def _is_cancelled(self, route: str, message: Message[Any]) -> bool:
        sending = sending_of(message.envelope)
        return sending.is_cancelled(self._cancels.time(route, sending.message_id))

    def _call(self, work: Callable[[], Awaitable[T]]) -> T:
        result = self._driver.call(work)
        self.advance()
        return result

    def _run_until(self, is_done: Callable[[], bool], limit_ms: float = math.inf) -> None:
        def has_died() -> bool:
            return self._serving is not None and self._serving.done()

        self._driver.run_until(lambda: has_died() or is_done(), limit_ms)
        if has_died():
            self.stop()  # which raises its fault

    def _is_drained(self) -> bool:
        journals = {
            self._names.queue(journal(name), QueueRole.PRIMARY) for name in self.app.config.routes
        }
        if any(each.is_busy for name, each in self.broker.queues.items() if name not in journals):
            return False
        if self._serving is None:
            return True
        listening = all(map(self._is_listening, self._worker.pools))
        return listening and self._executors.host.hooks.is_idle

    def _is_listening(self, pool: Pool) -> bool:
        """A worker takes suspects only after a spell of calm."""
        suspects = self.broker.queues[self._queue(pool.spec.name, QueueRole.SUSPECT)]
        is_stuck = bool(pool.pauses.reasons & {Pause.NO_EXECUTOR, Pause.OPERATOR})
        is_expecting = suspects.ready or pool.has_backlog or self._will_free(pool)
        return is_stuck or (pool.is_attached and not is_expecting)

    def _will_free(self, pool: Pool) -> bool:
        """Whether a stopped group has messages that will run with no operator's help."""
        if (consumer := pool.overflow.consumers.get(STOPPED)) is None:
            return False
        pauses = self._worker.control.pausing.in_force
        paused = {each.group for each in pauses if each.route == pool.spec.name}
        stopped = self.broker.queues[consumer.queue].ready
        return any(_message(each).group not in paused for each in stopped)

    def _inject(self, route: str, fault: Fault, times: int) -> None:
        self.app.config.route(route)
        self._recorder.faults[route].extend([fault] * times)

    def _queue(self, route: str, role: QueueRole) -> str:
        self.app.config.route(route)
        return self._names.queue(route, role)


def _milliseconds(span: float | str | timedelta) -> int:
    return round((parse_duration(span) if isinstance(span, str) else seconds("span", span)) * 1000)


def _message(stored: StoredMessage) -> Message[Any]:
    delivery = stored.delivery()
    return Message(delivery, Envelope.open(delivery))


def _bound_exchanges(config: Config) -> list[Exchange]:
    """Their types are not in the configuration: one that is bound with no key is a fanout."""
    binds = [bind for route in config.routes.values() for bind in route.bind]
    keyed = {bind.exchange for bind in binds if bind.key}
    names = {bind.exchange for bind in binds} - {config.namespace}
    return [Exchange(name, "topic" if name in keyed else "fanout") for name in names]
