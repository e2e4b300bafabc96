"""`twopool workers`."""

from dataclasses import asdict
from pathlib import Path

import click

from twopool.cli.live import on_broker
from twopool.cli.options import config_option, json_option, url_option
from twopool.cli.output import print_json
from twopool.cli.table import show, table
from twopool.clock import Clock
from twopool.config import format_duration, load_config, load_settings
from twopool.fleet.reports import WorkerReport
from twopool.operate.notices import some
from twopool.operate.summaries import summarise_worker, worker_name
from twopool.operate.workers import read_fleet

_HEADINGS = ("Worker", "Version", "Up", "Busy", "Longest run", "Owns", "Open breakers", "Paused")


@click.command("workers")
@config_option
@url_option
@json_option
def command(config_path: Path | None, url: str | None, as_json: bool) -> None:
    """Show each worker: its host, busy slots, longest run, owned routes and open breakers."""
    settings, config = load_settings(url=url), load_config(config_path)
    fleet = on_broker(settings, config, read_fleet)
    if as_json:
        print_json(asdict(fleet))
        return
    if fleet.workers:
        show(table(_HEADINGS, map(_row, fleet.workers), left=(0, 1, 4, 5, 6, 7)))
    if fleet.silent:
        click.echo(f"{fleet.silent} worker(s) are connected, but did not answer.")
    elif not fleet.workers:
        click.echo("No worker is running.")


def _row(worker: WorkerReport) -> list[str]:
    routes = worker.routes
    summary = summarise_worker(worker)
    longest = summary.longest_run
    breakers = [name for name, route in routes.items() if route.breaker_open]
    breakers += [f"{name} ({group})" for name, r in routes.items() for group in r.open_groups]
    paused = [
        name if len(route.paused) == len(route.slots) else f"{name} ({route.paused[0]})"
        for name, route in routes.items()
        if route.paused
    ]
    return [
        worker_name(worker),
        worker.version,
        format_duration(max(Clock().unix_ms() - worker.started, 0) // 1000),
        f"{summary.busy.total()}/{summary.slots.total()}",
        f"{format_duration(longest[0])} ({longest[1]})" if longest else "-",
        some(summary.owned) or "-",
        some(breakers) or "-",
        some(paused) or "-",
    ]
