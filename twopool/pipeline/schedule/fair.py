"""The runs that wait for a slot, on a route with groups: quiet groups first, noisy ones in turn."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection
from enum import Enum

from twopool.pipeline.job import Job, Run
from twopool.pipeline.schedule.ready import ReadyQueue, without

HALF_LIFE = 0.5  # seconds, of the record of what a group has used
BACKLOG_FOR = 1.0  # a group counts as having a backlog for so long after the last sign of one
BRIEF = 0.001  # runs this short keep no slot from anyone
INSTANT = 0.0001  # and a backlog of these is run sooner than it could be moved
PATIENCE = {True: 0.5, False: 0.01}  # before a backlog is moved: of instant runs, of others
PROBES = 3  # runs that a stopped group keeps, to try its downstream with
MOST_PROBING = 1000  # groups
FEW = 8  # noisy groups; more are a crowd, which may be all of the route's traffic
JAM, JAM_FOR = 32, 0.25  # so many runs of quiet groups that have waited so long are a jam
MOST_NEW = 1000  # groups, after which the idle ones are forgotten without waiting for a half-life
STOPPED_FOR = 60  # seconds past its probe's time, for which an idle group is known to be stopped


class _Waits(Enum):
    NOWHERE = 0
    AS_QUIET = 1
    AS_NOISY = 2


# Python 3.11 is slow to look up an enum's member, and each run needs several.
_NOWHERE, _AS_QUIET, _AS_NOISY = _Waits


class Group:
    """One group in one pool. It is forgotten soon after it falls idle."""

    waits = _NOWHERE
    running = 0
    seconds = count = 0.0  # of its recent runs
    backlog_until = blocked_until = -math.inf
    is_stopped = False  # its breaker is open

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.runs: deque[Run] = deque()

    def is_under(self, seconds: float) -> bool:
        return self.seconds < self.count * seconds


class FairQueue(ReadyQueue):
    """Noisy groups together leave a quarter of the slots free. Each message with no group is quiet.

    A crowd of noisy groups leaves only what the quiet ones use, and one slot more. Or else a route
    that is busy for all its groups would lose a quarter of its slots, and never catch up.

    `most` is how many runs one group may have at once. On a limited route, instant runs still
    make a slow backlog.
    """

    def __init__(self, slots: int, most: int | None, is_limited: bool) -> None:
        self._reserve = -(-slots // 4) if slots > 1 else 0
        self._slots = slots
        self._quiet_runs = max(self._reserve // 2, 1)  # at once, before a group is noisy
        self._most = most or math.inf
        self._is_limited = is_limited
        self._groups: dict[str | None, Group] = {}
        self._quiet: deque[Group] = deque()
        self._noisy: dict[Group, None] = {}  # those with runs waiting or running
        self._blocked: list[tuple[float, int, Group]] = []
        self._long: dict[Group, None] = {}  # they may hold more than they should
        self._paused: Collection[str] = ()
        self._stopped = self._count = self._running = 0
        self._quiet_peak = 0.0  # the most runs that quiet groups have lately had at once
        self._order = itertools.count()
        self._now = self._decayed_at = 0.0
        self._review_at = math.inf
        self._most_groups = MOST_NEW

    def __len__(self) -> int:
        return self._count

    @property
    def oldest(self) -> float:
        """Of the quiet groups' jobs. The others wait by design."""
        return min((g.runs[0].jobs[0].arrived for g in self._quiet if g.runs), default=math.inf)

    @property
    def held_back(self) -> int:
        quiet = sum(len(group.runs) for group in self._quiet if group.waits is _AS_QUIET)
        return max(self._count - quiet, 0)

    @property
    def wake_at(self) -> float:
        return min(self._blocked[0][0] if self._blocked else math.inf, self._review_at)

    @property
    def has_stopped_groups(self) -> bool:
        return bool(self._stopped or self._paused)

    def is_stopped(self, name: str | None) -> bool:
        return name in self._paused or (name in self._groups and self._groups[name].is_stopped)

    def noisy_groups(self) -> list[str]:
        groups = [g for g in list(self._groups.values()) if g.backlog_until > self._now]
        return [str(group.name) for group in sorted(groups, key=lambda group: -group.seconds)]

    def add(self, runs: list[Run]) -> None:
        groups = self._groups
        self._count += len(runs)
        for run in runs:
            job = run.jobs[0]
            run.group = name = job.group
            if (group := groups.get(name)) is None:
                group = groups[name] = Group(name)
            group.runs.append(run)
            if job.overflow is not None and name is not None:
                group.backlog_until = self._now + BACKLOG_FOR
            if group.waits is _NOWHERE:
                self._place(group)
            elif len(group.runs) > self._slots or group.backlog_until > self._now:
                self._long[group] = None

    def put_first(self, runs: list[Run]) -> None:
        self._count += len(runs)
        for run in reversed(runs):
            run.group = name = run.jobs[0].group
            group = self._groups.setdefault(name, Group(name))
            group.runs.appendleft(run)
            if group.waits is _NOWHERE:
                self._place(group)

    def take(self, count: int, now: float) -> list[Run]:
        self.advance(now)
        runs: list[Run] = []
        quiet = self._quiet
        while quiet and len(runs) < count:
            group = quiet.popleft()
            if not group.runs or group.running >= self._most or group.blocked_until > now:
                group.waits = _NOWHERE
            elif group.name is not None and self._is_noisy(group):
                group.waits, self._noisy[group] = _AS_NOISY, None
            else:
                runs.append(group.runs.popleft())
                group.running += group.name is not None
                if group.runs:
                    quiet.append(group)
                else:
                    group.waits = _NOWHERE
        if runs and self._noisy:
            running = self._running + len(runs) - sum(group.running for group in self._noisy)
            self._quiet_peak = max(self._quiet_peak, min(running, self._reserve))
        if self._noisy and len(runs) < count:
            runs += self._take_noisy(count - len(runs), now)
        self._count -= len(runs)
        self._running += len(runs)
        return runs

    def finished(self, runs: list[Run]) -> None:
        groups = self._groups
        self._running -= len(runs)
        for run in runs:
            if run.group is not None:
                group = groups[run.group]
                group.running -= 1
                if run.ended:
                    group.seconds += run.ended - run.began
                    group.count += 1
                if group.waits is _AS_NOISY and not (group.runs and self._is_noisy(group)):
                    self._calm(group)
                if group.runs and group.waits is _NOWHERE:
                    self._place(group)

    def block(self, name: str, until: float, is_stopped: bool) -> None:
        """A limit refuses it until then. A time that has passed lets it go on."""
        if (group := self._groups.get(name)) is None and is_stopped:
            group = self._groups[name] = Group(name)
        if group is not None:
            self._stopped += is_stopped - group.is_stopped
            group.is_stopped = is_stopped
            if name not in self._paused:
                self._block(group, until)

    def wake(self, name: str) -> None:
        """A run of it has ended, in either pool."""
        group = self._groups.get(name)
        if group and group.blocked_until > self._now and not group.is_stopped:
            self.block(name, self._now, False)

    def pause(self, names: Collection[str]) -> None:
        resumed, self._paused = [name for name in self._paused if name not in names], names
        for name in (*resumed, *names):
            if (group := self._groups.get(name)) is not None:
                self._block(group, math.inf if name in names else self._now)

    def advance(self, now: float) -> None:
        self._now = now
        while self._blocked and self._blocked[0][0] <= now:
            group = heapq.heappop(self._blocked)[2]
            if group.runs and group.waits is _NOWHERE:
                self._place(group)
        if now - self._decayed_at >= HALF_LIFE or len(self._groups) > self._most_groups:
            self._decay(0.5 ** ((now - self._decayed_at) / HALF_LIFE))
            self._clear_jam(now)
            self._decayed_at = now
            self._most_groups = len(self._groups) * 5 // 4 + MOST_NEW  # or each take would walk all

    def take_excess(self, now: float, only_stopped: bool) -> list[tuple[Job, bool]]:
        """The jobs that should wait in the broker, and whether each one's group is stopped."""
        excess: list[tuple[Job, bool]] = []
        self._review_at = math.inf
        if only_stopped and not self.has_stopped_groups:
            return excess
        for group in list(self._long):
            is_stopped = group.is_stopped or group.name in self._paused
            if only_stopped and not is_stopped:
                continue
            keep = self._share(group, is_stopped)
            if group.name is None or len(group.runs) <= keep:
                del self._long[group]
            elif not is_stopped and (due := self._moves_at(group)) > now:
                self._review_at = min(self._review_at, due)
            else:
                del self._long[group]
                excess += [(job, is_stopped) for job in self._trim(group, keep, is_stopped)]
        return excess

    def remove(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        removed: list[Job] = []
        for group in self._groups.values():
            if group.runs:
                self._count -= len(group.runs)
                group.runs, jobs = without(group.runs, unwanted)
                self._count += len(group.runs)
                removed += jobs
        return removed

    def remove_last(self, count: int) -> list[Job]:
        removed: list[Job] = []
        for group in (*reversed(self._quiet), *self._noisy):
            while group.runs and len(removed) < count:
                removed += reversed(group.runs.pop().jobs)
                self._count -= 1
        return removed[::-1]

    def _is_noisy(self, group: Group) -> bool:
        return (
            group.running >= self._quiet_runs
            or group.backlog_until > self._now
            or group.seconds > self._quiet_runs * HALF_LIFE
            or len(group.runs) > self._slots
            or (bool(group.runs) and group.runs[-1].jobs[0].overflow is not None)
        )

    def _place(self, group: Group) -> None:
        if group.name in self._paused:
            group.blocked_until = math.inf
        if group.blocked_until <= self._now:
            group.waits = _AS_QUIET
            self._quiet.append(group)
        if group.blocked_until > self._now or group.is_stopped or len(group.runs) > 1:
            self._long[group] = None

    def _block(self, group: Group, until: float) -> None:
        group.blocked_until = until
        if self._now < until < math.inf:
            heapq.heappush(self._blocked, (until, next(self._order), group))
        if group.runs and group.waits is _NOWHERE:
            self._place(group)
        self._long[group] = None

    def _calm(self, group: Group) -> None:
        if not (group.running and self._is_noisy(group)):
            del self._noisy[group]
            group.waits = _NOWHERE

    def _clear_jam(self, now: float) -> None:
        """Many groups can fill the pool together, each with too little to count as noisy."""
        late = [
            group
            for group in self._quiet
            if group.runs and group.runs[0].jobs[0].arrived < now - JAM_FOR
            if self._is_limited or not group.is_under(BRIEF)
        ]
        if sum(len(group.runs) for group in late) >= JAM:
            for group in late:
                if len(group.runs) > 1 and group.name is not None:
                    group.backlog_until, group.waits = now + BACKLOG_FOR, _AS_NOISY
                    self._noisy[group] = self._long[group] = None
            self._quiet = deque(group for group in self._quiet if group.waits is _AS_QUIET)

    def _noisy_room(self) -> int:
        reserve = self._reserve
        if len(self._noisy) > FEW:
            reserve = min(reserve, round(self._quiet_peak) + 1)
        return self._slots - reserve - sum(g.running for g in self._noisy if not g.is_under(BRIEF))

    def _take_noisy(self, count: int, now: float) -> list[Run]:
        """Whoever runs least goes next, so that each gets an even share of the slots' time."""
        free = self._noisy_room()
        waiting = [g for g in self._noisy if g.runs and g.blocked_until <= now]
        line = [(group.running, group.seconds, n, group) for n, group in enumerate(waiting)]
        heapq.heapify(line)
        runs: list[Run] = []
        while line and len(runs) < count:
            _, seconds, n, group = heapq.heappop(line)
            is_brief = group.is_under(BRIEF)
            share = max((count - len(runs)) // (len(line) + 1), 1) if is_brief else min(free, 1)
            if (share := int(min(share, len(group.runs), self._most - group.running))) > 0:
                runs += [group.runs.popleft() for _ in range(share)]
                group.running += share
                free -= not is_brief
                heapq.heappush(line, (group.running, seconds, n, group))
        return runs

    def _share(self, group: Group, is_stopped: bool) -> int:
        """How many of its runs may wait here."""
        if is_stopped:
            return PROBES if group.name not in self._paused and self._stopped < MOST_PROBING else 0
        if group.backlog_until <= self._now:
            return self._slots
        return int(max(min(self._slots // max(len(self._noisy), 1), self._most), 1))

    def _moves_at(self, group: Group) -> float:
        is_instant = group.is_under(INSTANT) and not self._is_limited
        if group.backlog_until > self._now and not is_instant:
            return self._now
        return group.runs[0].jobs[0].arrived + PATIENCE[is_instant]

    def _trim(self, group: Group, keep: int, is_stopped: bool) -> list[Job]:
        if is_stopped:  # probe with those that have failed least lately
            group.runs = deque(sorted(group.runs, key=lambda r: r.jobs[0].headers.last_failed or 0))
        kept: deque[Run] = deque()
        moved = []
        for run in group.runs:
            has_waited = run.jobs[0].overflow is not None and not is_stopped
            if len(kept) < keep or has_waited or run.is_isolated:
                kept.append(run)
            else:
                moved += run.jobs
        self._count -= len(group.runs) - len(kept)
        group.runs = kept
        if moved and not is_stopped:
            group.backlog_until = self._now + BACKLOG_FOR
        return moved

    def _decay(self, factor: float) -> None:
        self._quiet_peak *= factor
        for name, group in list(self._groups.items()):
            group.seconds *= factor
            group.count *= factor
            if group.runs or group.running:
                continue
            if group.waits is _AS_NOISY:
                self._calm(group)
            is_known = group.is_stopped and group.blocked_until + STOPPED_FOR > self._now
            is_recent = group.seconds > HALF_LIFE / 10 or group.backlog_until > self._now
            if not (is_known or is_recent):
                self._stopped -= group.is_stopped
                self._long.pop(group, None)
                del self._groups[name]
