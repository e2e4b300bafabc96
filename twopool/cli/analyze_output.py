"""How `twopool analyze` prints its report."""

import math
import textwrap

import click

from twopool.analyze.advice import Advice, Trial
from twopool.analyze.profile import Profile, arrivals
from twopool.analyze.report import Report
from twopool.cli.output import safe
from twopool.cli.table import show, table
from twopool.config import format_duration

CHART_WIDTH = 60
BAR_WIDTH = 20

_HEIGHTS = " ▁▂▃▄▅▆▇█"


def show_report(report: Report) -> None:
    profile, heading, study = report.profile, report.trace.heading, report.study
    length = format_duration(profile.seconds)
    click.secho(safe(f"{heading.source}: {profile.messages:,} message(s) in {length}"), bold=True)
    if profile.messages:
        _show_facts(report)
        _show_hottest(profile)
        click.secho(f"\nReplayed as {study.kind}s", bold=True)
        headings = ("Setting", "Runs", "Saved", "", "Mean delay", "Longest")
        show(table(headings, map(_row, study.trials), left=(0, 3)))
    if study.advice:
        _show_advice(study.advice)
    for note in report.notes():
        click.secho("\n" + textwrap.fill(note, 80), fg="yellow")


def _show_facts(report: Report) -> None:
    profile = report.profile
    pause = format_duration(profile.longest_pause)
    keys = f"{profile.distinct_keys:,} distinct key(s), by {' and '.join(report.trace.heading.key)}"
    facts = {
        "Arrivals": f"|{_chart(arrivals(report.trace, CHART_WIDTH))}|",
        "Rate": f"{profile.rate:,.1f}/s; {profile.busiest_second:,} in the busiest second",
        "Bursts": f"{profile.bursts if profile.bursts > 1 else 'none'}; longest pause {pause}",
        "Sizes": f"median {profile.median_size:,} bytes, largest {profile.largest_size:,}",
        "Duplicates": f"{profile.duplicate_share:.1%}; {keys}",
    }
    for name, text in facts.items():
        click.echo(f"{name:<12}{safe(text)}")


def _chart(rates: list[float]) -> str:
    top, highest = len(_HEIGHTS) - 1, max(rates)
    return "".join(_HEIGHTS[math.ceil(rate / highest * top)] for rate in rates)


def _show_hottest(profile: Profile) -> None:
    if profile.hottest:
        rows = [(f"{k.messages:,}", f"{k.share:.1%}", k.key or k.hash) for k in profile.hottest]
        click.echo()
        show(table(("Messages", "Share", "Hottest keys"), rows, left=(2,)))


def _row(trial: Trial) -> tuple[str, ...]:
    setting, result = trial
    bar = "█" * round(result.saved_share * BAR_WIDTH)
    delays = map(format_duration, (result.mean_delay, result.longest_delay))
    return setting.name, f"{result.runs:,}", f"{result.saved_share:.1%}", bar, *delays


def _show_advice(advice: Advice) -> None:
    setting, result = advice.trial
    click.secho(f"\nAdvice: {setting.name}", bold=True)
    click.echo(
        f"{result.runs:,} run(s) for {result.messages:,} message(s), "
        f"{format_duration(result.mean_delay)} later on average, "
        f"keep {advice.busy_slots:,.2f} slot(s) busy.\n"
    )
    for line in advice.toml.split("\n"):
        click.secho(safe(line), fg="green")
