"""Ladder arithmetic: a delay is a number of ticks, and each set bit is a level to wait in."""

from functools import lru_cache

from twopool.headers import Mark

TICK_MS = 125
LEVELS = 26  # the next level's TTL would not fit the broker's 32 bits
LONGEST_TICKS = 2**LEVELS - 1
FEW_HOPS = 3

# A queue passes its messages on in order, and slowly. So each of the lowest levels has others for
# bulk, and its regular one is left to short delays that come in small numbers.
BULK_LEVELS = 8
LAST_HOPS = (Mark.LAST, Mark.OTHER_LAST)


def queues(level: int) -> list[Mark]:
    """Those that a level has. The lowest is always a message's last."""
    if level >= BULK_LEVELS:
        return [Mark.REGULAR]
    return list(Mark) if level else [Mark.REGULAR, *LAST_HOPS]


def ttl_ms(level: int) -> int:
    return TICK_MS << level


def ticks(delay_ms: float) -> int:
    """Round up, so that nothing is early."""
    return int(-(-delay_ms // TICK_MS))


def levels(delay_ms: int) -> list[int]:
    """The levels to pass, highest first. A delay that outlasts them all goes round again."""
    count = min(ticks(delay_ms), LONGEST_TICKS)
    return [level for level in reversed(range(count.bit_length())) if count >> level & 1]


def marks(delay_ms: int, last: Mark) -> dict[int, Mark]:
    """Each level to pass, and its queue. `last` is the one that is wanted for the last hop."""
    passed = levels(delay_ms)
    if last is Mark.REGULAR and passed[0] >= BULK_LEVELS:
        last = Mark.LAST  # long delays may fall due together, however slowly they were sent
    before = Mark.REGULAR if last is Mark.REGULAR else Mark.BULK
    wanted = dict.fromkeys(passed, before) | {passed[-1]: last}
    return {level: mark if level < BULK_LEVELS else Mark.REGULAR for level, mark in wanted.items()}


def with_few_hops(shortest_ms: float, wanted_ms: float) -> int:
    """A delay near `wanted_ms` that costs the broker few hops, and is at least `shortest_ms`."""
    return _with_few_hops(shortest_ms, int(wanted_ms / TICK_MS))


@lru_cache(maxsize=1024)
def _with_few_hops(shortest_ms: float, wanted: int) -> int:
    floor = ticks(shortest_ms)
    count = max(floor, wanted & ~1)  # one tick of spread is not worth a hop
    while count.bit_count() > FEW_HOPS and count & (count - 1) >= floor:
        count &= count - 1
    return count * TICK_MS
