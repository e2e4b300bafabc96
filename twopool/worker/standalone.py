"""`twopool run`: a worker that has the process to itself."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, NoReturn

from twopool.broker.rabbit import Rabbit
from twopool.clock import Clock
from twopool.errors import TwopoolError
from twopool.executors import loop
from twopool.executors.application import Application
from twopool.executors.local import LocalExecutors
from twopool.executors.processes import log_forwarding
from twopool.executors.processes.executors import ProcessExecutors
from twopool.executors.processes.launcher import Launcher
from twopool.executors.watchdog import Watchdog
from twopool.observe.address import Address
from twopool.observe.report import Report
from twopool.worker import health, signals
from twopool.worker.output import Output
from twopool.worker.worker import STEP, Options, Worker

log = logging.getLogger("twopool.worker")

COLLECT_EVERY = 20_000  # new objects; Python's own 700 are passed by one read of the socket
KEEP_BLOCKS = 8 << 20  # bytes; or the buffers of each read would be mapped and faulted in anew


class Standalone:
    """The main process. `load` imports the application, in whichever process is to have it."""

    def __init__(self, load: Callable[[], Application], options: Options, http: Address | None):
        self._load = load
        self._options = options
        self._http = http
        self._worker: Worker | None = None
        self._processes: ProcessExecutors | None = None
        self._output = Output()
        self._merged: Any = None
        self._fault: TwopoolError | None = None

    def run_in_this_process(self) -> None:
        self._output.start()
        application = self._load()
        watchdog = partial(Watchdog, interrupts=True)
        executors = LocalExecutors(application, Clock(), watchdog=watchdog)

        async def build(_: AsyncExitStack) -> Worker:
            return self._new_worker(application, executors)

        self._run(build)

    def run_with_processes(self, set_up_log: Callable[[], None]) -> None:
        launcher = Launcher(self._load)
        gc.set_threshold(COLLECT_EVERY)  # in this process alone, which has none of the user's code
        bytes(KEEP_BLOCKS)  # once it has freed such a block, glibc reuses smaller ones
        self._output.start()
        set_up_log()  # only now, or the application would find logging set up already

        async def build(stack: AsyncExitStack) -> Worker:
            launcher.on_fault = partial(self._stop_after, asyncio.current_task())
            stack.push_async_callback(launcher.close, STEP)
            application, options = await launcher.load(), self._options
            stack.enter_context(log_forwarding.forwarding(launcher.log_writer.pipe))
            processes = ProcessExecutors(launcher, application, options.pools, options.processes)
            for number in signals.PASSED_ON:
                asyncio.get_running_loop().add_signal_handler(number, processes.signal, number)
            self._processes = processes
            return self._new_worker(application, processes)

        self._run(build)

    def _new_worker(self, application: Any, executors: Any) -> Worker:
        config, settings = application.config, application.settings
        worker = Worker(config, settings, Rabbit(settings.urls), Clock(), executors, self._options)
        worker.control.reporting.read_series = lambda: self._read_health().series
        return worker

    def _run(self, build: Callable[[AsyncExitStack], Any]) -> None:
        async def main() -> None:
            signals.cancel_on_signal(self._options.grace + 4 * STEP, self._end_at_once)
            metrics = partial(self._application_metrics, asyncio.get_running_loop())
            async with AsyncExitStack() as stack:
                stack.enter_context(health.served(self._http, self._read_health, metrics))
                self._worker = worker = await build(stack)
                gc.freeze()  # or a collection would walk all modules while a message waits
                await worker.run()

        with suppress(asyncio.CancelledError):
            loop.run(main())
        if self._fault is not None:
            raise self._fault

    def _stop_after(self, main: "asyncio.Task[Any] | None", fault: TwopoolError) -> None:
        """In order, as for a signal. Only a restart of the whole worker can help."""
        if self._fault is None and main is not None and not main.cancelling():
            self._fault = fault
            os.kill(os.getpid(), signal.SIGTERM)

    def _read_health(self) -> Report:
        if self._worker is None:
            return health.STARTING
        report = health.read(self._worker)
        report.series["dropped_lines"] = [self._output.dropped]
        return report

    def _application_metrics(self, event_loop: asyncio.AbstractEventLoop) -> bytes:
        """Called in a thread of the HTTP server."""
        from twopool.observe.merging import MergedMetrics

        if self._processes is None:
            return b""
        self._merged = self._merged or MergedMetrics()
        asking = self._processes.application_metrics()
        ended, pages = asyncio.run_coroutine_threadsafe(asking, event_loop).result(timeout=5)
        merged: bytes = self._merged.page(ended, pages)
        return merged

    def _end_at_once(self, why: str) -> NoReturn:
        if self._processes is not None:
            self._processes.kill()
        text = "stopping at once: %s. The broker takes back what was not acknowledged."
        log.warning(text, why, extra={log_forwarding.DIRECT: True})
        self._output.drain()
        os._exit(1)
