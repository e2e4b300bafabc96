"""Trying a range of settings on a trace, and choosing one."""

import json
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from twopool.analyze.replay import Result, Traffic, replay
from twopool.analyze.trace import Trace
from twopool.config import Kind, Route, format_duration
from twopool.errors import ConfigError
from twopool.operate.live import Progress
from twopool.policy.keys import DEFAULT_SOURCES

MOST_REPLAYED = 200_000
LARGEST_COST = 600  # twice this still fits the broker's usual ack timeout
WAITS = (0.1, 0.25, 0.5, 1, 2, 5, 15, 60)
MEMORIES = (1, 2, 5, 15, 60, 300, 3600)  # windows for payloads, which delay nothing
FEWEST_SLOTS, MOST_SLOTS = 4, 10_000
HEADROOM = 1.5

# A longer wait must save a fifth of the runs, and a hundredth of one slot's time.
_WORTHWHILE_FACTOR, _WORTHWHILE_SLOTS = 1.25, 0.01
_FOLDING_SIZE, _BATCH_SIZE = 1000, 500
_WORTH_PROCESSES = 20_000  # messages
_MOST_PROCESSES = 8


class Question(NamedTuple):
    kind: Kind | None
    cost: float | None
    batch: bool = False
    max_delay: float = 1


@dataclass(frozen=True)
class Setting:
    family: str
    wait: float = 0  # the most that it holds a message back by design
    window: float | None = None
    buffer: Mapping[str, Any] | None = None
    batch: bool = False

    @property
    def span(self) -> float:
        return self.window or self.wait

    @property
    def name(self) -> str:
        return f"{self.family} {format_duration(self.span)}" if self.span else self.family


class Trial(NamedTuple):
    setting: Setting
    result: Result


_Try = Callable[[Setting], Trial]
_Start = Callable[[list[Setting]], Iterator[Trial]]
_of_this_process: list[_Try] = []


class Advice(NamedTuple):
    trial: Trial  # with the advised concurrency
    toml: str
    busy_slots: float


class Study(NamedTuple):
    kind: Kind  # as which the trace was replayed
    replayed: int
    trials: list[Trial]
    advice: Advice | None


class Adviser:
    def __init__(self, trace: Trace, question: Question) -> None:
        self._route = trace.heading.route or "NAME"
        self._question = question
        self._kind = question.kind or Kind.REFERENCE
        self._cost = question.cost or 0
        self._traffic = Traffic(trace.first(MOST_REPLAYED), self._cost)
        self._key = _key_to_write(trace, self._kind)
        self._count = min(len(trace), MOST_REPLAYED)
        is_whole = self._count == len(trace)
        self._seconds = max(
            trace.heading.seconds if is_whole else trace.times[self._count] / 1e6, 0.001
        )

    def study(self, progress: Progress, meanwhile: Callable[[], object]) -> Study:
        """It calls `meanwhile` once other processes have their work."""
        settings = self._settings() if self._count else []
        is_answerable = self._question.kind and self._question.cost is not None
        allowed = self._allowed(settings) if is_answerable else []
        trials: dict[str, Trial] = {}
        advice = None
        cores = min(os.cpu_count() or 1, len(settings), _MOST_PROCESSES)
        at_once = cores if self._count >= _WORTH_PROCESSES else 1
        with (
            _trying_on(at_once, self._try) as start,
            progress.bar("replaying", len(settings)) as advance,
        ):
            tried = self._try_all(settings, start, at_once)
            meanwhile()
            for trial in tried:
                trials[trial.setting.name] = trial
                advance(1)
                if trial.setting in allowed and all(each.name in trials for each in allowed):
                    # The other settings are replayed meanwhile.
                    advice = self._advise(self._choose([trials[each.name] for each in allowed]))
        return Study(self._kind, self._count, [trials[each.name] for each in settings], advice)

    def _settings(self) -> list[Setting]:
        # A trace says little about a wait that is near its own length.
        waits = [wait for wait in WAITS if wait <= max(self._seconds / 3, WAITS[0])]
        batches = [_buffered("batch", wait, _BATCH_SIZE) for wait in waits]
        if self._question.batch:
            return batches
        if self._kind is Kind.COUNTER:
            return [Setting("every message"), *batches]
        if self._kind is Kind.PAYLOAD:
            spans = [span for span in MEMORIES if span <= max(self._seconds, MEMORIES[0])]
            return [Setting("every message"), *(Setting("window", 0, s) for s in spans)]
        windows = [Setting("window", wait, wait) for wait in waits]
        buffers = [_buffered("buffer", wait, _FOLDING_SIZE) for wait in waits]
        return [Setting("no waiting"), *windows, *buffers]

    def _allowed(self, settings: list[Setting]) -> list[Setting]:
        fitting = [setting for setting in settings if setting.batch == self._question.batch]
        return [each for each in fitting if each.wait <= self._question.max_delay] or fitting[:1]

    def _try_all(self, settings: list[Setting], start: _Start, at_once: int) -> Iterator[Trial]:
        """Buffers are tried a few at a time, shortest first, until one is always full."""

        def each_buffer(buffers: list[Setting], started: Iterator[Trial]) -> Iterator[Trial]:
            while buffers:
                for trial in started:
                    same = buffers if trial.result.always_full else buffers[:1]
                    yield from (Trial(setting, trial.result) for setting in same)
                    buffers = buffers[len(same) :]
                started = start(buffers[:at_once])

        buffers = [setting for setting in settings if setting.buffer]
        first = start(buffers[:at_once])
        others = start([setting for setting in settings if not setting.buffer])
        return chain(each_buffer(buffers, first), others)

    def _try(self, setting: Setting, slots: int = MOST_SLOTS, tolerable: float = math.inf) -> Trial:
        route = Route(**self._table(setting, slots))
        step = self._traffic.step_for(setting.wait)
        return Trial(setting, replay(self._traffic, route, setting.batch, step, tolerable))

    def _choose(self, allowed: list[Trial]) -> Trial:
        """The shortest wait that does nearly as well as any."""
        least = min(self._busy_slots(trial) for trial in allowed)
        enough = max(least * _WORTHWHILE_FACTOR, least + _WORTHWHILE_SLOTS)
        good = [trial for trial in allowed if self._busy_slots(trial) <= enough]
        return min(good, key=lambda trial: trial.setting.wait)

    def _advise(self, ideal: Trial) -> Advice:
        """Enough slots for the load with room to spare, and for its bursts to clear in time."""
        slots = _round_up(self._busy_slots(ideal) * HEADROOM)
        tolerable = ideal.result.longest_delay + self._question.max_delay / 4
        while slots < ideal.result.most_slots:
            result = self._try(ideal.setting, slots, tolerable).result
            if result.longest_delay <= tolerable and result.runs <= ideal.result.runs * 1.02:
                ideal = ideal._replace(result=result)
                break
            slots = _round_up(slots * 2)
        lines = [
            f"{key} = {_toml(value)}" for key, value in self._table(ideal.setting, slots).items()
        ]
        toml = "\n".join([f"[routes.{self._route}]", *lines])
        return Advice(ideal, toml, self._busy_slots(ideal))

    def _busy_slots(self, trial: Trial) -> float:
        return trial.result.runs * self._cost / self._seconds

    def _table(self, setting: Setting, slots: int) -> dict[str, Any]:
        """The route as TOML has it. What is replayed is built from what is printed."""
        window = {"window": format_duration(setting.window)} if setting.window else {}
        folds = window or self._kind in (Kind.REFERENCE, Kind.SIGNAL)
        dedup = ({"key": self._key} if self._key and folds else {}) | window
        table: dict[str, Any] = {
            "kind": self._kind,
            "primary": {"concurrency": slots},
            "buffer": setting.buffer or False,
            "dedup": dedup or False,
        }
        if self._cost * 2 > Route().timeout:
            table["timeout"] = format_duration(self._cost * 2)
        return table


@contextmanager
def _trying_on(processes: int, try_one: _Try) -> Iterator[_Start]:
    """Gives a function that tries settings. With several processes, it starts them at once."""
    if processes < 2:
        yield partial(map, try_one)
        return
    may_fork = sys.platform == "linux" and threading.active_count() == 1  # which spares the imports
    context = multiprocessing.get_context("fork" if may_fork else "spawn")
    with context.Pool(processes, _set_up_process, (try_one,)) as pool:
        yield partial(pool.imap, _try_in_process)


def _set_up_process(try_one: _Try) -> None:
    """Each process gets the trace once, and leaves Ctrl-C to its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _of_this_process.append(try_one)


def _try_in_process(setting: Setting) -> Trial:
    return _of_this_process[0](setting)


def _buffered(family: str, wait: float, size: int) -> Setting:
    buffer = {"size": size, "max_wait": format_duration(wait), "idle": format_duration(wait / 2)}
    return Setting(family, wait, buffer=buffer, batch=family == "batch")


def _key_to_write(trace: Trace, kind: Kind) -> list[str]:
    """The hashes cannot be made again, so the advice holds only for the key that made them."""
    heading = trace.heading
    if not heading.by and heading.key == DEFAULT_SOURCES[kind]:
        return []
    if not heading.by and heading.kind is Kind.SIGNAL:
        raise ConfigError(
            f"this trace is of signals, whose bodies it ignored: record a {kind} anew"
        )
    return list(heading.key)


def _round_up(slots: float) -> int:
    return min(2 ** math.ceil(math.log2(max(slots, FEWEST_SLOTS))), MOST_SLOTS)


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{key} = {_toml(item)}' for key, item in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)
