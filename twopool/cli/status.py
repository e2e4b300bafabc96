"""`twopool status`."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import asdict
from pathlib import Path

import click
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from twopool.cli.live import on_broker
from twopool.cli.options import config_option, json_option, url_option
from twopool.cli.output import print_json, safe
from twopool.cli.table import show, table
from twopool.config import load_config, load_settings
from twopool.errors import BrokerError
from twopool.headers import QueueRole
from twopool.operate.live import LiveNamespace
from twopool.operate.status import QueueStatus, Status, read_status

REDRAW_SECONDS = 2

_HEADINGS = ("Route", "Queue", "Ready", "In flight", "Consumers", "Published/s", "Acked/s")


@click.command("status")
@click.option("--watch", is_flag=True, help="Redraw until Ctrl-C; with --json, a line each time.")
@config_option
@url_option
@json_option
def command(watch: bool, config_path: Path | None, url: str | None, as_json: bool) -> None:
    """Show depth, consumers and rates by route and pool, and pauses, breakers and owners."""
    settings, config = load_settings(url=url), load_config(config_path)

    async def run(live: LiveNamespace) -> None:
        if watch and Console().is_terminal and not as_json:
            await _redraw(live)
        elif watch:
            await _stream(live, as_json)
        elif as_json:
            print_json(asdict(await read_status(live)))
        else:
            show(_picture(await read_status(live)))

    try:
        on_broker(settings, config, run)
    except KeyboardInterrupt:
        if not watch:  # Ctrl-C is how a watch ends
            raise


async def _samples(live: LiveNamespace) -> AsyncIterator[Status | BrokerError]:
    """A watch outlasts the outage that it was started for."""
    while True:
        try:
            yield await read_status(live)
        except BrokerError as fault:
            yield fault
        await asyncio.sleep(REDRAW_SECONDS)


async def _stream(live: LiveNamespace, as_json: bool) -> None:
    async for sample in _samples(live):
        if not as_json:
            show(Group(_timed_picture(sample), ""))
        elif isinstance(sample, Status):
            click.echo(json.dumps(asdict(sample)))
        else:
            click.echo(json.dumps({"error": str(sample)}))


async def _redraw(live: LiveNamespace) -> None:
    with Live(auto_refresh=False) as screen:
        async for sample in _samples(live):
            screen.update(_timed_picture(sample), refresh=True)


def _timed_picture(sample: Status | BrokerError) -> Group:
    picture = _picture(sample) if isinstance(sample, Status) else Text(safe(str(sample)), "red")
    return Group(Text(time.strftime("%X"), "dim"), picture)


def _picture(status: Status) -> Group:
    rows: list[tuple[str, ...]] = []
    for route, queues in status.routes.items():
        rows += [
            (route, role, *_figures(queue))
            for role, queue in queues.items()
            if role is not QueueRole.SUSPECT or queue.ready or queue.in_flight
        ]
        if route in status.overflow:
            rows.append((route, "overflow", f"{status.overflow[route]:,}"))
    rows += [("(all)", "ladder", f"{status.ladder:,}"), ("(all)", "stray", f"{status.stray:,}")]
    lines = [Text(safe(f"- {note}")) for note in status.notes]
    lines += [Text(safe(f"! {warning}"), "yellow") for warning in status.warnings]
    if status.not_checked:
        lines.append(Text(safe(f"Not checked: {status.not_checked}."), "dim"))
    return Group(table(_HEADINGS, rows, left=(0, 1)), *lines)


def _figures(queue: QueueStatus) -> list[str]:
    if queue.ready is None:
        return ["missing"]
    counts = (queue.ready, queue.in_flight, queue.consumers)
    rates = (queue.published_per_second, queue.acked_per_second)
    return [_figure(count, ",") for count in counts] + [_figure(rate, ",.1f") for rate in rates]


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
