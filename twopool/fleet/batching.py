"""One trip to a remote store at a time. All that is asked meanwhile travels together, in order."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from twopool.fleet.store import StoreDown

TIMEOUT = 1

Call = TypeVar("Call")
Reply = TypeVar("Reply")


class Batcher(Generic[Call, Reply]):
    """`send` gives one reply for each call."""

    def __init__(self, send: Callable[[list[Call]], Awaitable[list[Reply]]]) -> None:
        self._send = send
        self._calls: list[Call] = []
        self._callers: list[tuple[asyncio.Future[list[Reply]], slice]] = []
        self._sending: asyncio.Task[None] | None = None

    async def ask(self, calls: Sequence[Call]) -> list[Reply]:
        if not calls:
            return []
        future: asyncio.Future[list[Reply]] = asyncio.get_running_loop().create_future()
        self._callers.append((future, slice(len(self._calls), len(self._calls) + len(calls))))
        self._calls += calls
        self._sending = self._sending or asyncio.create_task(self._send_all())
        return await future

    def close(self) -> None:
        if self._sending is not None:
            self._sending.cancel()

    async def _send_all(self) -> None:
        while self._callers:
            calls, callers, self._calls, self._callers = self._calls, self._callers, [], []
            try:
                async with asyncio.timeout(TIMEOUT):
                    replies = await self._send(calls)
            except Exception as error:  # whatever it is, no caller may be left waiting
                for future, _ in callers:
                    if not future.done():
                        future.set_exception(StoreDown(str(error) or "no answer in time"))
            else:
                for future, own in callers:
                    if not future.done():
                        future.set_result(replies[own])
        self._sending = None
