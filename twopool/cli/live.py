"""Running a command's work on the broker."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from twopool.cli.progress import Steps
from twopool.config import Config, Settings
from twopool.operate.live import LiveNamespace, open_namespace

T = TypeVar("T")


def on_broker(
    settings: Settings, config: Config, work: Callable[[LiveNamespace], Awaitable[T]]
) -> T:
    async def run() -> T:
        async with open_namespace(settings, config, Steps()) as live:
            return await work(live)

    return asyncio.run(run())
