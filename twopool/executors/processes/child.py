"""A handler process: it enters the lifespan, and runs what the main process sends."""

import asyncio
import atexit
import gc
import logging
import os
import resource
import signal
import socket
import sys
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from twopool.clock import Clock
from twopool.errors import TwopoolError
from twopool.executors import loop
from twopool.executors.application import Application
from twopool.executors.base import ParkFacts, RunnerId
from twopool.executors.host import Host, Runner
from twopool.executors.packing import decode_packed, decode_work
from twopool.executors.processes import fork_server
from twopool.executors.processes.layout import SharedMemory
from twopool.executors.processes.pipe import Pipe, frame, receive
from twopool.executors.watchdog import Watchdog
from twopool.headers import QueueRole
from twopool.observe import tracing
from twopool.policy.retry import describe

log = logging.getLogger("twopool.worker")

LOWER_PRIORITY = 10  # the secondary pool's niceness, above the worker's
FAILED_TO_LEAVE = 96  # the exit status after a lifespan that failed on its way out
OUT_OF_MEMORY = 97  # the exit status after a run that passed `max_memory`
ABOUT_TO_BE_KILLED = signal.SIGXCPU  # sent only to a process that traces


def serve(application: Application, sock: socket.socket, memory: int, is_fork: bool) -> None:
    """A fork's exit functions are those of the template, whose things are still in use."""
    _, pool, layout, max_memory, is_shared = receive(sock)
    if pool == QueueRole.SECONDARY:
        os.nice(LOWER_PRIORITY)
    slots = {RunnerId(route, QueueRole(pool), keys): count for route, keys, count in layout}
    os.register_at_fork(after_in_child=partial(_leave_the_worker, sock.fileno()))
    gc.freeze()  # so that no collection walks the imported modules while a message waits
    child = Child(application, SharedMemory(memory, slots), slots, max_memory, is_shared)
    # A kill would lose what a buffer holds, and other processes would write amid unbuffered lines.
    with suppress(AttributeError, ValueError):
        sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    is_final = loop.run(child.run(sock))
    tracing.flush()
    if is_final or not is_fork:
        run_exit_functions()


def run_exit_functions() -> None:
    atexit._run_exitfuncs()


class Child:
    """Carries out the main process's orders. Each `_on_` method is one of them."""

    _host: Host
    _pipe: Pipe

    def __init__(
        self,
        application: Application,
        memory: SharedMemory,
        slots: dict[RunnerId, int],
        max_memory: int | None,
        is_shared: bool,
    ) -> None:
        self._application = application
        self._memory = memory
        self._slots = slots
        self._ids = list(slots)
        self._max_memory = max_memory
        self._is_shared = is_shared
        self._background: set[asyncio.Task[None]] = set()

    async def run(self, sock: socket.socket) -> bool:
        """Returns whether the whole worker is stopping, and not only this process."""
        self._stopped: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        has_started = False
        try:
            async with self._application.lifespan() as state:
                has_started = True
                await self._work(sock, state)
        except BaseException as error:
            if not isinstance(error, TwopoolError):
                log.error("the lifespan failed", exc_info=error)
                error = TwopoolError(f"the lifespan failed: {describe(error)}")
            elif has_started:
                log.error("the lifespan failed: %s", error)
            if not has_started:
                sock.sendall(frame("failed", str(error), error.exit_status))
            fork_server.end(FAILED_TO_LEAVE if has_started else 1)
        return self._stopped.done() and self._stopped.result()

    async def _work(self, sock: socket.socket, state: object) -> None:
        self._host = Host(self._application, state, self._memory.stop_flag, Clock())
        self._pipe = await Pipe.over(sock, self._obey)
        if is_tracing := tracing.is_on():
            signal.signal(ABOUT_TO_BE_KILLED, self._save_spans)
        self._pipe.send("ready", is_tracing)
        with Watchdog(self._host) if self._is_shared else nullcontext():
            either: list[asyncio.Future[Any]] = [self._stopped, self._pipe.closed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        self._host.close()
        self._on_metrics()
        await asyncio.sleep(0)

    def _save_spans(self, *_: object) -> None:
        from twopool.observe import spans

        routes = self._application.config.routes
        try:
            spans.end_running({name: route.timeout for name, route in routes.items()})
            tracing.flush()
        finally:
            fork_server.end(1)

    def _obey(self, order: str, *arguments: Any) -> None:
        getattr(self, f"_on_{order}")(*arguments)

    def _runner(self, index: int) -> Runner:
        runner = self._ids[index]
        return self._host.runners.get(runner) or self._host.open(
            runner, self._slots[runner], self._memory.table(runner), partial(self._report, index)
        )

    def _report(self, index: int, results: list[Any]) -> None:
        if self._max_memory is not None and _peak_memory() > self._max_memory:
            fork_server.end(OUT_OF_MEMORY)
        self._pipe.send("ended", index, results)

    def _on_run(self, index: int, work: bytes) -> None:
        self._runner(index).submit(decode_work(work))

    def _on_cancel(self, index: int, number: int, timed_out: bool) -> None:
        self._pipe.send("cancelled", index, number, self._runner(index).cancel(number, timed_out))

    def _on_forget(self, index: int, tokens: list[int]) -> None:
        self._host.forget(self._ids[index], tokens)

    def _on_parked(self, route: str, pool: str, message: bytes, facts: ParkFacts) -> None:
        self._host.parked(route, QueueRole(pool), decode_packed(message), facts)

    def _on_ping(self) -> None:
        self._pipe.send("pong")

    def _on_metrics(self) -> None:
        client: Any = sys.modules.get("prometheus_client")
        try:
            self._pipe.send("metrics", client.generate_latest() if client else b"")
        except Exception as error:  # a collector is the user's code
            log.error("the application's metrics cannot be read: %s", describe(error))

    def _on_finish_hooks(self) -> None:
        self._background.add(task := asyncio.create_task(self._host.hooks.finish()))
        task.add_done_callback(lambda _: self._pipe.send("hooks_finished"))

    def _on_stop(self, is_final: bool) -> None:
        self._pipe.send("stopping")
        if not self._stopped.done():
            self._stopped.set_result(is_final)


def _peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _leave_the_worker(pipe: int) -> None:
    """A process that a handler forks must die when it is told to, and not hold the pipe open."""
    restore_signals()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), pipe, inheritable=False)


def restore_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
