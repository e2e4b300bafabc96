"""Measurements of how many messages a second, and at what cost."""

import time

from bench.job import Letter
from bench.results import Figures
from bench.trial import Reading, Trial

SECONDS = 1.5
RETRIED = 40_000


def between(first: Reading, last: Reading) -> Figures:
    count = last.done - first.done
    per_message = 1e6 / max(count, 1)
    return {
        "rate": count / (last.time - first.time),
        "cpu": (last.cpu - first.cpu) * per_message,
        "broker_cpu": (last.broker_cpu - first.broker_cpu) * per_message,
    }


def _finish(trial: Trial, first: Reading, count: int, cut_off: float) -> Figures:
    finished = trial.within(cut_off, lambda: trial.done >= count)
    figures = between(first, trial.read()) | {"messages": count, "cut_off": not finished}
    if finished:
        trial.verify_empty()
        if trial.done != count:
            raise trial.failure(f"it handled {trial.done} of {count} messages")
    return figures


def drain(trial: Trial, most: int = 10**6, times: float = 1, customers: int = 1) -> Figures:
    """The clock starts once a tenth is handled, which leaves out start-up."""
    count = int(min(trial.entrant.pace * SECONDS, most) * times * trial.scale)
    trial.fill(trial.capture(Letter()), count, range(customers))
    trial.start_worker()
    trial.expect("a tenth to be handled", lambda: trial.done >= count // 10)
    return _finish(trial, trial.read(), count, cut_off=5 * SECONDS * times)


def retry(trial: Trial, counts: dict[str, int]) -> Figures:
    """From the first failure to the last success. The delay passes while others are failing."""
    count = int(counts.get(trial.entrant.name, RETRIED) * trial.scale)
    trial.fill(trial.capture(Letter("fail-once")), count)
    trial.start_worker()
    trial.expect("the first failure", lambda: trial.failed)
    return _finish(trial, trial.read(), count, cut_off=8 + count / 2000)


def _read_after(trial: Trial, seconds: float) -> Reading:
    """Confirms may come in bulk, so read just as some have."""
    time.sleep(seconds)
    before = trial.done
    trial.expect("a confirm", lambda: trial.done > before)
    return trial.read()


def publish(trial: Trial) -> Figures:
    [sample] = trial.capture(Letter())
    trial.start_publisher()
    _read_after(trial, 0)
    first, last = _read_after(trial, 0.2), _read_after(trial, 1.5 * trial.scale)
    trial.stop()
    trial.expect("all to be queued", lambda: trial.client.inspect(sample.queue)[0] >= last.done)
    return between(first, last) | {"messages": last.done}
