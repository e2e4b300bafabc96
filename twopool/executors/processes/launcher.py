"""Starting processes that hold the application, from a main process that never imports it."""

import asyncio
import os
import signal
import socket
from collections import deque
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

    def __init__(self, pid: int, pipe: Pipe, status: asyncio.Future[int | None]) -> None:
        self.pid = pid
        self.pipe = pipe
        self.memory = -1  # a descriptor, until it is mapped
        self.failure: TwopoolError | None = None  # what it said that it gave up on
        self._status = status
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
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        self.kill()
        await asyncio.wait(both, timeout=_STATUS_WAIT)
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
        with theirs:
            socket.send_fds(self._sock, [b"f"], [theirs.fileno(), extra])
        self._asked.append(answer := asyncio.get_running_loop().create_future())
        pid, status = await answer
        forked = Forked(pid, await Pipe.over(ours), status)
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

    template: Forked

    def __init__(self, load: Load) -> None:
        ours, theirs = socket.socketpair()

        def serve() -> None:
            ours.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            fork_server.serve(theirs, partial(enter, load), {})

        fork_server.fork(serve)
        theirs.close()
        self._bare = _Server(ours)
        self._loaded: _Server | None = None
        self._spare: asyncio.Task[Forked] | None = None
        self.unforkable: str | None = None  # what the application's import does, if so

    async def load(self) -> Description:
        await self._bare.connect()
        ours, theirs = socket.socketpair()
        with theirs:
            self.template = await self._bare.fork("describe", theirs.fileno())
        facts, self.unforkable = await self._answer()
        self._loaded = _Server(ours)
        await self._loaded.connect()
        handlers = {route: HandlerInfo(*info) for route, info in facts["handlers"].items()}
        config, settings = Config(**facts["config"]), load_settings(**facts["settings"])
        return Description(config, settings, handlers, facts["has_hooks"])

    async def start(self) -> Forked:
        """A process that has the application, or soon will, and waits to be told its pool."""
        if self._loaded and not self.unforkable and not self.template.ended.done():
            return await self._fork(self._loaded)
        spare, self._spare = self._spare, asyncio.create_task(self._fork(self._bare))
        with suppress(OSError):
            if spare is not None and not (await spare).ended.done():
                return spare.result()
        return await self._fork(self._bare)

    async def _fork(self, server: _Server) -> Forked:
        with ExitStack() as stack:
            stack.callback(os.close, memory := layout.new_file())
            forked = await server.fork("handle", memory)
            stack.pop_all()
        forked.memory = memory
        return forked

    async def _answer(self) -> Any:
        loaded: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def hear(news: str, *arguments: Any) -> None:
            self.template.hear(news, *arguments)
            if news == "loaded":
                loaded.set_result(arguments)

        self.template.pipe.handle = hear
        await asyncio.wait([loaded, self.template.ended], return_when=asyncio.FIRST_COMPLETED)
        if loaded.done():
            return loaded.result()
        ending = describe_ending(self.template.ended.result())
        raise self.template.failure or TwopoolError(f"the application's import {ending}")

    async def close(self, seconds: float) -> None:
        """The template first writes what is left of the log."""
        if self._spare is not None:
            with suppress(OSError):
                (await self._spare).kill()
                await self._spare.result().ended
        if template := getattr(self, "template", None):
            template.pipe.close_writing()
            await asyncio.wait([template.ended], timeout=seconds if self._loaded else 0)
            template.kill()
            await template.ended


def describe_ending(status: int | None) -> str:
    if status is None:
        return "ended"
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
