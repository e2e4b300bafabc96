"""A lock that one session holds at a time."""

import asyncio

from twopool.broker.port import Receiver


class MemoryLock:
    def __init__(self) -> None:
        self.receiver: Receiver = lambda _: None
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def release(self) -> None:
        self.lose("it was released")

    def lose(self, cause: str) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)
