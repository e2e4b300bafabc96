"""Ladder arithmetic: a delay is a number of ticks, and each set bit is a level to wait in."""

TICK_MS = 125
LEVELS = 26  # the next level's TTL would not fit the broker's 32 bits
LONGEST_TICKS = 2**LEVELS - 1
FEW_HOPS = 3


def ttl_ms(level: int) -> int:
    return TICK_MS << level


def ticks(delay_ms: float) -> int:
    """Round up, so that nothing is early."""
    return int(-(-delay_ms // TICK_MS))


def levels(delay_ms: int) -> list[int]:
    """The levels to pass, highest first. A delay that outlasts them all goes round again."""
    count = min(ticks(delay_ms), LONGEST_TICKS)
    return [level for level in reversed(range(count.bit_length())) if count >> level & 1]


def with_few_hops(shortest_ms: float, wanted_ms: float) -> int:
    """A delay near `wanted_ms` that costs the broker few hops, and is at least `shortest_ms`."""
    floor = ticks(shortest_ms)
    count = max(floor, int(wanted_ms // TICK_MS) & ~1)  # one tick of spread is not worth a hop
    while count.bit_count() > FEW_HOPS and count & (count - 1) >= floor:
        count &= count - 1
    return count * TICK_MS
