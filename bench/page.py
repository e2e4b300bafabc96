"""Writes all tables beside the results, and the chart and summary of the performance page."""

from collections.abc import Iterator
from pathlib import Path

from bench import chart
from bench.results import FILE, Results, Standings, best, median
from bench.scenes import SCENES
from bench.tables import figure, number, table

TABLES = FILE.with_suffix(".md")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
BEGIN, END = "<!-- scripts/bench writes from here -->", "<!-- to here -->"

SUMMARY = (  # a label, a scene, twopool's entrant, and a figure
    ("Drain a full queue, messages a second", "drain", "twopool", "rate"),
    ("Publish with confirms, messages a second", "publish", "twopool", "rate"),
    ("Publish one at a time, messages a second", "publish-sync", "twopool", "rate"),
    ("Fail once and retry, messages a second", "retry", "twopool", "rate"),
    ("Run each message in a process, messages a second", "process", "twopool", "rate"),
    ("Fresh p99 wait on an idle worker, ms", "idle", "twopool", "p99"),
    ("Fresh p99 wait behind 5,000 retries, ms", "backlog", "twopool", "p99"),
    ("Fresh p99 wait while retries burn the CPU, ms", "burn", "twopool", "p99"),
    ("Other customers' p99 wait during one's flood, ms", "noisy", "twopool+group", "p99"),
)


def _capacity(scenes: dict[str, Standings]) -> Iterator[str]:
    ours = [scenes.get(name, {}).get("twopool") for name in ("publish", "drain", "retry")]
    costs = [(median(entry, "broker_cpu"), median(entry, "cpu")) for entry in ours if entry]
    if len(costs) < len(ours):
        return
    (publish, _), (drain, worker), (retry, retry_worker) = costs
    yield "### What a core buys"
    yield "Worked out from twopool's CPU costs in `publish`, `drain` and `retry`."
    rows = {
        "The broker, for a message that is published and handled": publish + drain,
        "The broker, if it also fails once": publish + retry,
        "A worker, for a message that is handled": worker,
        "A worker, if it also fails once": retry_worker,
    }
    lines = [f"| {who} | {number(us)} | {number(1e6 / us)} |" for who, us in rows.items() if us]
    yield "\n".join(["| | CPU µs | messages/s for each core |", "| --- | --: | --: |", *lines])


def _tables(results: Results) -> Iterator[str]:
    packages = ", ".join(f"{name} {version}" for name, version in results["packages"].items())
    yield "# Benchmark results"
    yield (
        f"`scripts/bench --save` writes this file from `{FILE.name}`. "
        "[Performance](../docs/performance.md) has the method. "
        "A column such as `/ pika` gives each rate as a multiple of that contestant's."
    )
    yield f"{results['machine']}. {packages}."
    yield "\n".join(f"- **{name}**: {text}" for name, text in results["settings"].items())
    for version, scenes in sorted(results["brokers"].items()):
        yield f"## On RabbitMQ {version}"
        for name in filter(scenes.__contains__, SCENES):
            yield f"### `{name}`"
            yield f"{SCENES[name].title}."
            yield table(scenes[name], scenes.get("idle", {}))
        yield from _capacity(scenes)


def _summary(scenes: dict[str, Standings]) -> Iterator[str]:
    yield "| | twopool | Best framework | Best hand-tuned client |"
    yield "| --- | --: | --: | --: |"
    for label, scene, ours, metric in SUMMARY:
        if ours in (standings := scenes.get(scene, {})):
            rivals = (best(standings, role, metric) for role in ("peer", "client"))
            cells = [name and f"{figure(standings[name], metric)} ({name})" for name in rivals]
            yield f"| {' | '.join([label, figure(standings[ours], metric), *cells])} |"


def write(results: Results) -> None:
    TABLES.write_text("\n\n".join(_tables(results)) + "\n")
    version, scenes = max(results["brokers"].items(), key=lambda item: len(item[1]))
    chart.draw(version, scenes, PAGE.with_suffix(".svg"))
    text = PAGE.read_text()
    setting = f"RabbitMQ {version}; {results['machine']}."
    parts = [text.partition(BEGIN)[0] + BEGIN, setting, "\n".join(_summary(scenes)), END]
    PAGE.write_text("\n\n".join(parts) + text.partition(END)[2])
