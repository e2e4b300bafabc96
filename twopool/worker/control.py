"""What steers a worker from outside: pauses, schedules, cancels and operators' questions."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from twopool.broker.port import Sender, Session
from twopool.broker.session import RabbitSession
from twopool.clock import Clock
from twopool.config import Config
from twopool.fleet.cancel_list import CancelList
from twopool.fleet.cancels import CancelReader
from twopool.fleet.peers import Peers
from twopool.fleet.records import Records
from twopool.fleet.trouble import Trouble
from twopool.pipeline.consume import Repair
from twopool.pipeline.pool import Pool
from twopool.schedules.ticker import Ticker
from twopool.topology.names import Names
from twopool.worker.cancelling import Cancelling
from twopool.worker.ladder_order import keep_ladder_in_order
from twopool.worker.pausing import Pausing
from twopool.worker.reporting import Reporting

LOOK_AT_THE_CLOCK = 10  # seconds; a machine that slept, or had its clock set, is no later
LAST_TURN = 0.5  # seconds that a stop gives a turn at the records to end


class Control:
    """Its parts, and their start and stop."""

    def __init__(
        self,
        config: Config,
        session: Session,
        sender: Sender,
        peers: Peers,
        repair: Repair,
        cancels: CancelReader | None,
        clock: Clock,
    ) -> None:
        self._session = session
        self._names = names = Names(config.namespace)
        self._records = pauses, schedules = [
            Records(session, sender, name) for name in (names.pauses, names.schedules)
        ]
        trouble = Trouble(names, lambda: repair.request(next(iter(config.routes))))
        self.pausing = Pausing(pauses, peers, clock, trouble)
        self.ticker = Ticker(config, schedules, sender, peers, clock, trouble)
        listed = Records(session, sender, names.cancels, names.to_cancels)
        self.cancelling = Cancelling(
            cancels, CancelList(listed, clock.monotonic), names, clock, trouble
        )
        self.reporting = Reporting(session, sender, peers, names, clock, trouble)

    async def start(self, pools: list[Pool]) -> None:
        """Before any pool consumes."""
        self.reporting.pools = pools
        await self.pausing.start(pools)
        await self.cancelling.start(pools)

    def work(self, *, is_alone: bool) -> list[Coroutine[Any, Any, None]]:
        """A worker that is alone is told of each change, and so sets no timer to look for one."""
        if is_alone:
            return [self.ticker.run()]
        work = [self.ticker.run(LOOK_AT_THE_CLOCK), self.pausing.run(), self.reporting.run()]
        if isinstance(self._session, RabbitSession):  # no command looks at a stand-in's ladder
            work.append(keep_ladder_in_order(self._session, self._names))
        return [*work, self.cancelling.run()]

    async def finish(self) -> None:
        """Before its work is cancelled, or a tick that is sent but not recorded would repeat."""
        await asyncio.gather(*(records.finish(LAST_TURN) for records in self._records))

    async def close(self) -> None:
        self.pausing.close()
        if self.cancelling.store:
            await self.cancelling.store.close()
