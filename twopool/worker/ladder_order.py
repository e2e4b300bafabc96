"""Putting the ladder back in order after an operator's command was killed."""

import asyncio
import logging

from twopool.broker.session import RabbitSession
from twopool.errors import AccessRefused, BrokerError, TopologyError
from twopool.log_limit import LogLimit
from twopool.reading.looks import finish_looks
from twopool.topology.names import Names

log = logging.getLogger("twopool.worker")

COUNT_EVERY = 5
PAUSE_AFTER_FAULT = 30


async def keep_ladder_in_order(session: RabbitSession, names: Names) -> None:
    warnings = LogLimit(log)
    while True:
        pause = COUNT_EVERY
        try:
            if await _has_notes(session, names) and await finish_looks(session, names):
                log.info("put the ladder in order, after a look at it was cut short")
        except AccessRefused:
            raise
        except (BrokerError, TopologyError) as fault:
            pause = PAUSE_AFTER_FAULT
            warnings.warning(
                "a look at the ladder was cut short, so some messages may be late until "
                f"`twopool waiting list` is run: this worker cannot restore their order: {fault}"
            )
        await asyncio.sleep(pause)


async def _has_notes(session: RabbitSession, names: Names) -> bool:
    """Others tell of a lost broker, a missing queue and missing permissions."""
    try:
        return (await session.count(names.looks))[0] > 0
    except BrokerError:
        return False
