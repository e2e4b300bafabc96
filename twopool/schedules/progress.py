"""Which of a schedule's ticks are still to be sent. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

from twopool.config.periodic import Periodic
from twopool.schedules import times

LATE_MS = 60_000  # a tick that nobody could send for this long was missed
_LISTED_MS = 2 * LATE_MS
_WRONG_CLOCK_MS = 86_400_000


class Progress(NamedTuple):
    """What the fleet has done for one schedule, in Unix milliseconds. It is a stored format.

    Recent ticks are listed one by one, since workers on two versions of a schedule interleave.
    """

    settled: int  # nothing up to here is sent any more
    sent: list[int]
    next: int  # by the version of the schedule that wrote this


def merged(records: Iterable[object]) -> dict[str, Progress]:
    """There is one record, unless a worker was killed between adding one and removing the last."""
    found: dict[str, Progress] = {}
    for record in records:
        for name, entry in record.items() if isinstance(record, dict) else ():
            match entry:
                case [int(settled), list(sent), int(due)] if all(type(t) is int for t in sent):
                    new = Progress(settled, sent, due)
                    older, newer = sorted((found.get(name, new), new))
                    found[name] = newer._replace(sent=sorted({*older.sent, *newer.sent}))
    return found


def advance(
    schedule: Periodic, known: Progress | None, started: int, now: int
) -> tuple[list[int], Progress]:
    """The ticks that a worker which `started` then must send now, and the progress after that."""
    missed_up_to = max(started, now - LATE_MS)
    if known is None or known.settled > now + _WRONG_CLOCK_MS:
        known = Progress(0, [], times.NEVER)
    ticks = times.between(schedule, max(missed_up_to, known.settled), now)
    ticks = sorted(set(ticks) - set(known.sent))
    # Going by `next`, a time that a changed schedule has only now come to name was not missed.
    if schedule.missed == "once" and known.next <= missed_up_to:
        done = max([known.settled, *known.sent])
        if (last := times.last_between(schedule, done, missed_up_to)) is not None:
            ticks.insert(0, last)
    settled = max(known.settled, now - _LISTED_MS)
    sent = sorted(tick for tick in (*known.sent, *ticks) if tick > settled)
    return ticks, Progress(settled, sent, times.next_after(schedule, now))
