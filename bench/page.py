"""Writes the measured part of the performance page, which is all that follows the marker."""

from collections.abc import Iterator
from pathlib import Path

from bench import chart
from bench.results import Results, Standings, median
from bench.scenes import SCENES
from bench.tables import number, table

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MARKER = "<!-- scripts/bench writes all that follows, from performance.json. -->"
CHART = "performance.svg"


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


def _sections(results: Results) -> Iterator[str]:
    packages = ", ".join(f"{name} {version}" for name, version in results["packages"].items())
    yield "## Results"
    yield f"![The headline scenes: medians, with a line from the least to the most]({CHART})"
    yield f"{results['machine']}. {packages}."
    yield "\n".join(f"- **{name}**: {text}" for name, text in results["settings"].items())
    for version, scenes in sorted(results["brokers"].items()):
        yield f"## On RabbitMQ {version}"
        for name in filter(scenes.__contains__, SCENES):
            yield f"### `{name}`"
            yield f"{SCENES[name].title}."
            yield table(scenes[name], scenes.get("idle", {}))
        yield from _capacity(scenes)


def write(results: Results, folder: Path) -> None:
    by_hand = PAGE.read_text().partition(MARKER)[0]
    (folder / PAGE.name).write_text(by_hand + "\n\n".join([MARKER, *_sections(results)]) + "\n")
    version, scenes = max(results["brokers"].items(), key=lambda item: len(item[1]))
    chart.draw(version, scenes, folder / CHART)
