"""The order in which the messages of a ladder level must expire, and restoring it."""

import re
from functools import partial

from twopool.broker.session import RabbitSession
from twopool.headers import LARGEST_NUMBER, level_header, read_number
from twopool.policy import ladder
from twopool.reading.expiries import Expiries
from twopool.reading.glance import Glance, header_names
from twopool.reading.scan import Scan
from twopool.topology.names import Names
from twopool.wire.frames import Delivery
from twopool.wire.layout import Layout

_GLANCE = Glance(*header_names("due", "expires"), b"x-death")
_death_times = re.compile(rb"\x04timeT(.{8})", re.DOTALL).findall


def leaves(
    level: int, layout: Layout, due: int | None, expires: int | None, deaths: bytes
) -> int | None:
    """About when this level's TTL runs out for a message, in Unix ms. No delivery tells that."""
    if due is None:
        return None
    if (wait_below := layout.derived.get(level)) is None:
        marked = (each for each in range(level) if level_header(each).encode() in layout.places)
        wait_below = layout.derived[level] = sum(map(ladder.ttl_ms, marked))
    on_time: int = (due if expires is None else min(due, expires)) - wait_below
    # One that came down late, as after an outage, leaves late too.
    if deaths and (hops := _death_times(deaths)):
        entered = min(int.from_bytes(max(hops)) * 1000, LARGEST_NUMBER)
        return max(on_time, entered + ladder.ttl_ms(level))
    return on_time


async def restore_order(session: RabbitSession, names: Names) -> None:
    """Take each level whole, and hand it back in order. The most urgent come first."""
    for queue, level in names.ladder_queues.items():
        expiries = Expiries(partial(_estimate, level))
        await Scan(session, None, queue, expiries=expiries).run(_leave_alone)


def _estimate(level: int, deliveries: list[Delivery]) -> list[int | None]:
    return [
        leaves(level, layout, read_number(due), read_number(expires), deaths)
        for layout, (_, due, expires, deaths) in map(_GLANCE.at, deliveries)
    ]


async def _leave_alone(_: list[Delivery]) -> None:
    pass
