"""The chart at the top of the performance page."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.results import Standings, median, values, was_cut_off
from bench.tables import number

PANELS = {
    "drain": ("rate", "Drain, messages a second"),
    "publish": ("rate", "Publish with confirms, messages a second"),
    "retry": ("rate", "Fail once and retry, messages a second"),
    "backlog": ("p99", "Fresh p99 wait with 5,000 retrying, ms"),
}
COLOURS = {"ours": "#0b6bcb", "peer": "#9aa3ad", "client": "#9aa3ad", "limit": "#dde1e6"}


def _panel(axes: Axes, standings: Standings, metric: str, title: str) -> None:
    sign = -1 if metric == "rate" else 1
    names = sorted(standings, key=lambda name: sign * median(standings[name], metric))
    for place, name in enumerate(names):
        entry = standings[name]
        middle, rounds = median(entry, metric), values(entry, metric)
        axes.barh(place, middle, color=COLOURS[entry["role"]])
        axes.hlines(place, min(rounds), max(rounds), color="#222222", linewidth=1)
        label = number(middle) + (" (cut off)" if was_cut_off(entry) else "")
        axes.text(max(rounds), place, f"  {label}", va="center")
    axes.set_yticks(range(len(names)), names)
    axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(version: str, scenes: dict[str, Standings], path: Path) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained", facecolor="white")
    figure.supxlabel(f"One worker each, on RabbitMQ {version}", fontsize=9, color="#555555")
    measured = [name for name in PANELS if name in scenes]
    for place, name in enumerate(measured, start=1):
        _panel(figure.add_subplot(2, 2, place), scenes[name], *PANELS[name])
    with matplotlib.rc_context({"svg.hashsalt": "twopool"}):  # the same file for the same figures
        figure.savefig(path, metadata={"Date": None})
