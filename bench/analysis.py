"""The measurement of `twopool analyze`, on a saved trace of a minute."""

import json
import random
from pathlib import Path

from bench import commands
from bench.results import Figures
from bench.trial import Trial

SECONDS = 60
LINE = "analyze --from trace.jsonl --kind reference --cost 20ms"


def write_trace(path: Path, count: int, keys: int) -> None:
    """Arrivals at random. The nth most common key is n times as rare as the first."""
    chance = random.Random(0)
    times = sorted(chance.randrange(SECONDS * 10**6) for _ in range(count))
    heading = {"twopool-trace": 1, "source": "bench", "seconds": SECONDS, "messages": count}
    rows = (f'[{time},"{int(keys ** chance.random()):016x}",220]' for time in times)
    path.write_text("\n".join([json.dumps(heading), *rows]))


def analyze(trial: Trial, count: int = 600_000, keys: int = 10_000) -> Figures:
    count = int(count * trial.scale)
    write_trace(Path(trial.job.folder, "trace.jsonl"), count, keys)
    seconds, cpu, _ = commands.run(trial, LINE)
    return {"seconds": seconds, "cpu_seconds": cpu}
