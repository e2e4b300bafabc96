"""What one console shares among its visitors."""

import asyncio

from twopool.config import Config, Settings
from twopool.console.access import Sessions
from twopool.console.actions import Actions
from twopool.console.filters import Aliases
from twopool.console.looks import Looks
from twopool.console.monitor import Monitor
from twopool.operate.history import History


class State:
    """`sessions` is None where the application that mounts the console does the login."""

    def __init__(
        self, settings: Settings, config: Config, sessions: Sessions | None, read_only: bool
    ) -> None:
        self.settings, self.config, self.sessions = settings, config, sessions
        self.history = History(config.routes)
        self.looks = Looks(settings, config, self.history.shares.count)
        self.monitor = Monitor(settings, config, self.history, self.looks.expire)
        self.actions = Actions(read_only)
        self.aliases = Aliases()

    async def close(self) -> None:
        await asyncio.gather(self.monitor.close(), self.looks.close(), self.actions.close())
