"""A picture of the arrivals, and of runs against delay. It needs the `plot` extra."""

from itertools import groupby
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twopool.config import format_duration
from twopool.operate.analysis.profile import arrivals
from twopool.operate.analysis.report import Report

STEPS = 120


def draw(report: Report, title: str, path: Path) -> None:
    with matplotlib.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(12, 4.5), layout="constrained")
        figure.suptitle(title, parse_math=False)
        _arrivals(figure.add_subplot(1, 2, 1), report)
        _trade_off(figure.add_subplot(1, 2, 2), report)
        figure.savefig(path, dpi=120)


def _arrivals(axes: Axes, report: Report) -> None:
    seconds = report.profile.seconds
    edges = [seconds * step / STEPS for step in range(STEPS + 1)]
    axes.stairs(arrivals(report.trace, STEPS), edges, fill=True)
    title = f"{report.profile.messages:,} messages, {report.profile.duplicate_share:.0%} duplicates"
    axes.set(title=title, xlabel="seconds", ylabel="messages a second")


def _trade_off(axes: Axes, report: Report) -> None:
    study = report.study
    for number, (family, group) in enumerate(groupby(study.trials, lambda t: t.setting.family)):
        trials = list(group)
        points = [(t.result.mean_delay, 100 * t.result.saved_share) for t in trials]
        axes.plot(*zip(*points, strict=True), marker="o", label=family, clip_on=False)
        for (setting, _), point in zip(trials, points, strict=True):
            if span := setting.window or setting.wait:
                offset = (4, -12) if number % 2 == 0 else (4, 6)
                axes.annotate(
                    format_duration(span), point, offset,
                    textcoords="offset points", fontsize=8, color=f"C{number}",
                )  # fmt: skip
    if study.advice:
        result = study.advice.trial.result
        point = (result.mean_delay, 100 * result.saved_share)
        axes.plot(*point, "ko", markersize=14, fillstyle="none", label="advice", clip_on=False)
    # Waits span milliseconds to a minute, and some are zero.
    axes.set_xscale("symlog", linthresh=0.01, linscale=0.4)
    axes.xaxis.set_major_formatter(lambda seconds, _: format_duration(seconds))
    axes.set_xlim(0, 2 * max([0.05, *(trial.result.mean_delay for trial in study.trials)]))
    axes.set(title=f"Replayed as {study.kind}s", xlabel="mean delay added", ylabel="runs saved, %")
    axes.set_ylim(0, 108)
    axes.grid(alpha=0.3)
    if study.trials:
        axes.legend(loc="best")
