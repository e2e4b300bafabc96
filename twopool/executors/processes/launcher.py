"""Starting processes that hold the application, from a main process that never imports it."""

import asyncio
import os
import signal
import socket
import time
from asyncio import FIRST_COMPLETED
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from twopool.config import Config, Settings, load_settings
from twopool.errors import TwopoolError
from twopool.executors.base import HandlerInfo
from twopool.executors.processes import fork_server, layout
from twopool.executors.processes.pipe import Pipe
from twopool.executors.processes.template import Load, enter
from twopool.process_group import killed_if_orphaned

_STATUS_WAIT = 1  # seconds, from a closed pipe until the exit status is given up on


@dataclass(frozen=True)
class Description:
    """All that the main process knows of the application."""

    config: Config
    settings: Settings
    handlers: dict[str, HandlerInfo]
    has_hooks: bool


class Forked:
    """A forked process. It is killed with its subprocesses when it ends, or when this one does."""

    def __init__(
        self, pid: int, pipe: Pipe, status: asyncio.Future[int | None], server: Pipe
    ) -> None:
        self.pid = pid
        self.pipe = pipe
        self.memory = -1  # a descriptor, until it is mapped
        self.failure: TwopoolError | None = None  # what it said that it gave up on
        self._status = status
        self._server_lost = server.closed  # only a process's parent learns its status
        self._watcher = ExitStack()
        self._watcher.enter_context(killed_if_orphaned(pid))
        self.ended = asyncio.create_task(self._wait())
        pipe.handle = self.hear

    def hear(self, news: str, *arguments: Any) -> None:
        if news == "failed":
            self.failure = TwopoolError(arguments[0])
            self.failure.exit_status = arguments[1]

    def signal(self, number: int) -> None:
        if not self._status.done():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        if not self.ended.done():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    async def _wait(self) -> int | None:
        both: list[asyncio.Future[Any]] = [self._status, self.pipe.closed]
        await asyncio.wait(both, return_when=FIRST_COMPLETED)
        self.kill()
        await asyncio.wait([self.pipe.closed], timeout=_STATUS_WAIT)
        status_or_none: list[asyncio.Future[Any]] = [self._status, self._server_lost]
        await asyncio.wait(status_or_none, timeout=_STATUS_WAIT, return_when=FIRST_COMPLETED)
        self.pipe.close()
        self._watcher.close()
        return self._status.result() if self._status.done() else None


class _Server:
    """The main process's end of a fork server."""

    pipe: Pipe

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._asked: deque[asyncio.Future[tuple[int, asyncio.Future[int | None]]]] = deque()
        self._statuses: dict[int, asyncio.Future[int | None]] = {}

    async def connect(self) -> None:
        self.pipe = await Pipe.over(self._sock.dup(), self._hear)
        self.pipe.closed.add_done_callback(self._lost)

    async def fork(self, order: str, extra: int) -> Forked:
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_error:
            on_error.enter_context(ours)
            socket.send_fds(self._sock, [b"f"], [theirs.fileno(), extra])
            self._asked.append(answer := asyncio.get_running_loop().create_future())
            pid, status = await answer
            on_error.pop_all()
        forked = Forked(pid, await Pipe.over(ours), status, self.pipe)
        forked.pipe.send(order)
        return forked

    def _hear(self, news: str, subject: Any, status: int | None = None) -> None:
        if news == "exited":
            if subject in self._statuses:
                self._statuses.pop(subject).set_result(status)
        elif (answer := self._asked.popleft()).cancelled():
            return
        elif news == "refused":
            answer.set_exception(OSError(subject))
        else:
            self._statuses[subject] = answer.get_loop().create_future()
            answer.set_result((subject, self._statuses[subject]))

    def _lost(self, _: object) -> None:
        while self._asked:
            self._hear("refused", "its fork server has ended")


class Launcher:
    """Make it before any thread or event loop: it forks at once, while that is still safe.

    Handler processes are forks of the template, which has imported the application. Where such a
    fork is unsafe, each imports the application itself, and a spare does so ahead of need.
    """

    log_writer: Forked  # never one that forks: a log handler may start a thread, or connect

    def __init__(self, load: Load) -> None:
        self.began = time.monotonic()
        self.on_fault: Callable[[TwopoolError], None] = lambda _: None  # it can start no more
        ours, theirs = socket.socketpair()

        def serve() -> None:
            ours.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.register_at_fork(after_in_child=fork_server.heed_signals)
            fork_server.serve(theirs, partial(enter, load), {})

        fork_server.fork(serve)
        theirs.close()
        self._bare = _Server(ours)
        self._loaded: _Server | None = None
        self._helpers: list[Forked] = []  # the template, and the log writer if that is another
        self._spare: asyncio.Task[Forked] | None = None
        self.unforkable: str | None = None  # what the application's import does, if so

    async def load(self) -> Description:
        await self._bare.connect()
        ours, theirs = socket.socketpair()
        with theirs:
            self._helpers.append(template := await self._bare.fork("describe", theirs.fileno()))
        facts, self.unforkable = await _answer(template)
        self._loaded = _Server(ours)
        await self._loaded.connect()
        if not self.unforkable:
            self._helpers.append(await self._fork(self._loaded, "log"))
            os.close(self._helpers[-1].memory)
        self.log_writer = self._helpers[-1]
        handlers = {route: HandlerInfo(*info) for route, info in facts["handlers"].items()}
        config, settings = Config(**facts["config"]), load_settings(**facts["settings"])
        return Description(config, settings, handlers, facts["has_hooks"])

    async def start(self) -> Forked:
        """A process that has the application, or soon will, and waits to be told its pool."""
        if self._loaded and not self.unforkable and not self._loaded.pipe.closed.done():
            return await self._fork(self._loaded)
        if self._bare.pipe.closed.done():
            self.on_fault(TwopoolError("cannot start a handler process: the fork server has ended"))
            raise OSError("the fork server has ended")
        spare, self._spare = self._spare, asyncio.create_task(self._fork(self._bare))
        with suppress(OSError):
            if spare is not None and not (await spare).ended.done():
                return spare.result()
        return await self._fork(self._bare)

    async def _fork(self, server: _Server, order: str = "handle") -> Forked:
        with ExitStack() as stack:
            stack.callback(os.close, memory := layout.new_file())
            forked = await server.fork(order, memory)
            stack.pop_all()
        forked.memory = memory
        return forked

    async def close(self, seconds: float) -> None:
        """What is left of the log is written first."""
        if self._spare is not None:
            with suppress(OSError):
                (await self._spare).kill()
                await self._spare.result().ended
        if ended := [helper.ended for helper in self._helpers]:
            for helper in self._helpers:
                helper.pipe.close_writing()
            await asyncio.wait(ended, timeout=seconds if self._loaded else 0)
            for helper in self._helpers:
                helper.kill()
            await asyncio.wait(ended)


async def _answer(template: Forked) -> Any:
    loaded: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def hear(news: str, *arguments: Any) -> None:
        template.hear(news, *arguments)
        if news == "loaded":
            loaded.set_result(arguments)

    template.pipe.handle = hear
    await asyncio.wait([loaded, template.ended], return_when=FIRST_COMPLETED)
    if loaded.done():
        return loaded.result()
    ending = describe_ending(template.ended.result())
    raise template.failure or TwopoolError(f"the application's import {ending}")


def describe_ending(status: int | None) -> str:
    if status is None:
        return "ended"
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
