"""A picture of the arrivals, and of runs against delay. It needs the `plot` extra."""

from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twopool.analyze.advice import Trial
from twopool.analyze.profile import arrivals
from twopool.analyze.report import Report
from twopool.config import Kind, format_duration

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
    # A payload's window delays nothing, so its length is what is traded.
    by_window = study.kind is Kind.PAYLOAD and not report.question.batch

    def point(trial: Trial) -> tuple[float, float]:
        setting, result = trial
        return setting.span if by_window else result.mean_delay, 100 * result.saved_share

    for family, group in groupby(study.trials, lambda trial: trial.setting.family):
        _curve(axes, family, [(point(trial), trial.setting.span) for trial in group])
    if study.advice:
        ring = point(study.advice.trial)
        axes.plot(*ring, "ko", markersize=14, fillstyle="none", label="advice", clip_on=False)
    # Times span milliseconds to minutes, and some are zero.
    axes.set_xscale("symlog", linthresh=1 if by_window else 0.01, linscale=0.4)
    axes.xaxis.set_major_formatter(lambda seconds, _: format_duration(seconds))
    axes.set_xlim(0, 2 * max([0.05, *(point(trial)[0] for trial in study.trials)]))
    axes.set(title=f"Replayed as {study.kind}s", ylabel="runs saved, %", ylim=(0, 108))
    axes.set_xlabel("window" if by_window else "mean delay added")
    axes.grid(alpha=0.3)
    if study.trials:
        axes.legend(loc="lower right")


def _curve(axes: Axes, family: str, marks: list[tuple[tuple[float, float], float]]) -> None:
    across, up = zip(*(point for point, _ in marks), strict=True)
    [line] = axes.plot(across, up, marker="o", label=family, clip_on=False)
    offset = (0, -17 if family == "window" else 10)  # two curves may run close together
    style: dict[str, Any] = {"ha": "center", "fontsize": 8, "color": line.get_color()}
    for point, span in marks:
        if span:
            axes.annotate(format_duration(span), point, offset, textcoords="offset points", **style)
