"""When a schedule's ticks are, in Unix milliseconds."""

import itertools
from collections.abc import Iterator
from datetime import datetime

from cronsim import CronSim

from twopool.config.periodic import Periodic
from twopool.headers import LARGEST_NUMBER

NEVER = LARGEST_NUMBER


def after(schedule: Periodic, moment: int) -> Iterator[int]:
    """Each tick that is later than this moment."""
    if schedule.every is not None:
        gap = round(schedule.every * 1000)
        yield from range(moment - moment % gap + gap, NEVER, gap)
        return
    for time in CronSim(str(schedule.cron), datetime.fromtimestamp(moment // 1000, schedule.zone)):
        # From inside an hour that is being repeated, cron offers that hour's first pass.
        if (tick := round(time.timestamp() * 1000)) > moment:
            yield (moment := tick)


def next_after(schedule: Periodic, moment: int) -> int:
    return next(after(schedule, moment), NEVER)


def between(schedule: Periodic, start: int, end: int) -> list[int]:
    """After `start`, up to and including `end`."""
    return list(itertools.takewhile(end.__ge__, after(schedule, start)))


def last_between(schedule: Periodic, start: int, end: int) -> int | None:
    """It looks back further and further, since years of downtime may hold millions of ticks."""
    span = 1000
    while not (ticks := between(schedule, max(end - span, start), end)) and end - span > start:
        span *= 4
    return ticks[-1] if ticks else None


def upcoming(schedule: Periodic, moment: datetime, count: int) -> list[datetime]:
    """The next times, in the schedule's zone."""
    ticks = itertools.islice(after(schedule, int(moment.timestamp() * 1000)), count)
    return [datetime.fromtimestamp(tick / 1000, schedule.zone) for tick in ticks]
