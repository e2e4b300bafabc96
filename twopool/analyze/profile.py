"""What a trace shows before any setting is tried: rate, sizes, bursts and duplicates."""

import heapq
import itertools
import operator
import statistics
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from twopool.analyze.trace import NO_KEY, Trace

HOT_KEYS = 5
SHORTEST_PAUSE = 100_000  # microseconds

_SECOND = 1_000_000
_PILES = 64
_MEDIAN_OF = 50_000


@dataclass(frozen=True)
class HotKey:
    key: str | None  # known only while listening
    hash: str
    messages: int
    share: float


@dataclass(frozen=True)
class Profile:
    messages: int
    seconds: float
    rate: float
    busiest_second: int
    median_size: int
    largest_size: int
    bursts: int  # 1 for a stream that never pauses
    longest_pause: float
    distinct_keys: int  # a message with no key counts as one of its own
    without_key: int
    duplicate_share: float
    hottest: list[HotKey]


def profile(trace: Trace) -> Profile:
    count, seconds = len(trace), trace.heading.seconds
    gaps = array("q", map(operator.sub, trace.times[1:], trace.times))
    pause = max(SHORTEST_PAUSE, 10 * _median(gaps))
    longest = max(gaps, default=0)
    without_key = trace.keys.count(NO_KEY)
    distinct, hottest = _count_keys(trace)
    return Profile(
        messages=count,
        seconds=seconds,
        rate=count / seconds if seconds else 0,
        busiest_second=_busiest_second(trace.times),
        median_size=_median(trace.sizes),
        largest_size=max(trace.sizes, default=0),
        bursts=bool(count) + (sum(map(pause.__le__, gaps)) if longest >= pause else 0),
        longest_pause=longest / _SECOND,
        distinct_keys=distinct + without_key,
        without_key=without_key,
        duplicate_share=1 - (distinct + without_key) / count if count else 0,
        hottest=[HotKey(trace.labels.get(k), f"{k:016x}", n, n / count) for n, k in hottest],
    )


def arrivals(trace: Trace, steps: int) -> list[float]:
    """Messages a second, in each of so many equal steps."""
    step = max(trace.heading.seconds, 0.001) / steps
    ends = [bisect_left(trace.times, step * number * _SECOND) for number in range(steps)]
    return [(end - start) / step for start, end in itertools.pairwise([*ends, len(trace)])]


def _count_keys(trace: Trace) -> tuple[int, list[tuple[int, int]]]:
    """A pile at a time: one counter of every key would take several times the trace's memory."""
    piles = [array("Q") for _ in range(_PILES)]
    for key in filter(None, trace.keys):
        piles[key % _PILES].append(key)
    distinct, leaders = 0, []
    for counter in map(Counter, piles):
        distinct += len(counter)
        leaders += [(count, key) for key, count in counter.most_common(HOT_KEYS) if count > 1]
    return distinct, heapq.nlargest(HOT_KEYS, leaders)


def _busiest_second(times: Sequence[int]) -> int:
    most = 0
    for last, time in enumerate(times):
        most += time - times[last - most] < _SECOND
    return most


def _median(values: Sequence[int]) -> int:
    return statistics.median_low(values[:: len(values) // _MEDIAN_OF + 1] or [0])
