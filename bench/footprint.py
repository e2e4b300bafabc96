"""Measurements of what a program costs while it does nothing."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from bench.job import Letter
from bench.results import Figures
from bench.trial import Trial

IDLE_SECONDS = 2


def idle_worker(trial: Trial) -> Figures:
    samples = trial.capture(Letter())
    trial.fill(samples, 1)
    began = time.monotonic()
    trial.start_worker()
    trial.expect("the first message", lambda: trial.done)
    ready = 1000 * (time.monotonic() - began)
    time.sleep(0.3)
    first = trial.read()
    time.sleep(IDLE_SECONDS * trial.scale)
    last = trial.read()
    share = (last.cpu - first.cpu) / (last.time - first.time)
    return {"memory": trial.megabytes(), "idle_cpu": 100 * share, "ready": ready}


def help_text(trial: Trial) -> Figures:
    command = [str(Path(sys.executable).with_name(trial.entrant.module)), "--help"]

    def milliseconds() -> float:
        begin = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return 1000 * (time.perf_counter() - begin)

    return {"answer": statistics.median(milliseconds() for _ in range(5))}
