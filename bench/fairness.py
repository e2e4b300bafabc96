"""Measurements of groups, limits and order: what one customer's messages do to the others'."""

import itertools
import time
from bisect import bisect_left
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from bench import throughput, waits
from bench.bare import Sample
from bench.job import Letter
from bench.results import Figures
from bench.trial import Trial, replayed, send

QUIET = range(40)
NOISY, SLOW = [1000], [1001]
FLOOD = 20_000


def _during_flood(trial: Trial, fresh: Sample, flood: list[Sample], rate: int | None) -> Figures:
    messages = list(replayed(flood, int(FLOOD * trial.scale), NOISY))
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(send, trial.job.url, messages, rate)
        figures = waits.measure(trial, fresh, FLOOD / rate if rate else waits.SECONDS, QUIET)
        sending.result()
    return figures


def noisy(trial: Trial, rate: int | None, slow: int = 0) -> Figures:
    [fresh], flood = trial.capture(waits.TIMED), trial.capture(Letter())
    slow_ones = trial.capture(Letter("slow")) if slow else []
    waits.warm_up(trial, fresh, QUIET)
    trial.fill(slow_ones, slow, SLOW)
    return _during_flood(trial, fresh, flood, rate)


def flood(trial: Trial, count: int = 4000) -> Figures:
    """A copy is one more publish, so twopool's outcomes say how many each message cost."""
    count = int(count * trial.scale)
    trial.fill(trial.capture(Letter()), count, NOISY)
    trial.start_worker()
    trial.expect("a tenth to be handled", lambda: trial.done >= count // 10)
    first = trial.read()
    trial.expect("all to be handled", lambda: trial.done >= count)
    return throughput.between(first, trial.read()) | {"publishes": 1 + trial.copies() / count}


def floods(trial: Trial, big: int = 2000, small: int = 200) -> Figures:
    """The waits are those of the small one."""
    [timed], work = trial.capture(waits.TIMED), trial.capture(Letter())
    waits.warm_up(trial, timed, QUIET)
    for customer in range(1000, 1007):
        trial.fill(work, int(big * trial.scale), [customer])
    return waits.of(trial, trial.stream(timed, small / 10_000, [1007], per_second=10_000))


def dead_group(trial: Trial, count: int = 5000) -> Figures:
    """The waits are how late the quiet groups' retries run."""
    [retried], failing = trial.capture(Letter("timed-retry")), trial.capture(Letter("fail"))
    trial.start_worker()
    trial.await_consumer(retried)
    trial.fill(failing, int(count * trial.scale), NOISY)
    trial.expect("the first failure", lambda: trial.failed)
    time.sleep(trial.job.delay)
    before, seconds = trial.failed, waits.SECONDS * trial.scale
    sent = trial.stream(retried, seconds, range(400), per_second=30)
    others = max(trial.failed - before - len(sent), 0) / seconds
    figures = waits.of(trial, sent, after=trial.job.delay)
    return figures | {"others": others, "parked": trial.count("parked")}


def _most_at_once(runs: list[tuple[int, int]]) -> int:
    steps = sorted([(began, 1) for began, _ in runs] + [(ended, -1) for _, ended in runs])
    return max(itertools.accumulate(step for _, step in steps))


def _most_in_a_second(runs: list[tuple[int, int]]) -> int:
    starts = sorted(began for began, _ in runs)
    return max(bisect_left(starts, start + 10**9) - index for index, start in enumerate(starts))


def caps(trial: Trial, seconds: float = 3.5) -> Figures:
    """The highest that all workers' handlers saw, as three groups compete and one then goes on."""
    logged = trial.capture(Letter("logged"))
    trial.fill(logged, 180, range(3))
    trial.fill(logged, 400)
    trial.start_worker()
    trial.expect("the first run", lambda: trial.done)
    trial.within(seconds, lambda: False)
    groups = defaultdict(list)
    for customer, began, ended in trial.probe.runs():
        groups[customer].append((began, ended))
    every = list(itertools.chain(*groups.values()))
    return {
        "at_once": _most_at_once(every),
        "group_at_once": max(map(_most_at_once, groups.values())),
        "a_second": _most_in_a_second(every),
        "group_a_second": max(map(_most_in_a_second, groups.values())),
    }


def memory(trial: Trial, count: int, customers: int) -> Figures:
    count = int(count * trial.scale)
    trial.fill(trial.capture(Letter()), count, range(customers))
    trial.start_worker()
    sizes = []
    for tenth in range(1, 11):
        trial.expect("another tenth", lambda tenth=tenth: trial.done >= count * tenth // 10)
        sizes.append(trial.megabytes())
    return {"memory": max(sizes), "early_memory": sizes[0], "halfway_memory": sizes[4]}


def _block_a_key(trial: Trial) -> tuple[Sample, list[Sample]]:
    [fresh], failing = trial.capture(waits.TIMED), trial.capture(Letter("fail"))
    followers = trial.capture(Letter())
    waits.warm_up(trial, fresh, QUIET)
    trial.fill(failing, 1, NOISY)
    trial.expect("the failure", lambda: trial.failed)
    return fresh, followers


def blocked_key(trial: Trial) -> Figures:
    """The followers come at 4,000 a second. Afterwards none of them should move."""
    fresh, followers = _block_a_key(trial)
    figures = _during_flood(trial, fresh, followers, 4000)
    time.sleep(0.5)
    before = trial.copies()
    time.sleep(1)
    return figures | {"circling": trial.copies() - before}


def takeover(trial: Trial, count: int = 100_000) -> Figures:
    """From the launch of a second worker, once the first is killed, to its first fresh run."""
    fresh, followers = _block_a_key(trial)
    trial.fill(followers, int(count * trial.scale), NOISY)
    last = trial.stream(fresh, 0.01, QUIET)[0]
    trial.expect("the followers to be set aside", lambda: last in trial.probe.starts())
    trial.await_quiet()
    trial.stop()
    sent = trial.stream(fresh, 0.01, QUIET)[0]
    trial.start_worker()
    trial.expect("a fresh run", lambda: sent in trial.probe.starts())
    return {"ready": (trial.probe.starts()[sent] - sent) / 1e6}
