"""`twopool parked`."""

import asyncio
import functools
import json
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import click

from twopool.cli import parked_output
from twopool.cli.options import config_option, json_option, url_option
from twopool.cli.output import print_json
from twopool.cli.progress import Steps
from twopool.cli.times import parse_duration_or_time
from twopool.config import Config, Settings, load_config, load_settings
from twopool.errors import TwopoolError
from twopool.operate.live import open_namespace
from twopool.operate.parked.message import REASONS, Selection
from twopool.operate.parked.queue import Parked

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    settings: Settings
    config: Config
    route: str
    selection: Selection

    def run(self, work: Callable[[Parked], Awaitable[T]], **narrower: Any) -> T:
        async def connected() -> T:
            async with open_namespace(self.settings, self.config, Steps()) as live:
                return await work(Parked(live, self.route, replace(self.selection, **narrower)))

        return asyncio.run(connected())


def with_filters(function: Callable[..., None]) -> Callable[..., None]:
    """The arguments that every subcommand shares reach it as one `Request`."""

    @click.argument("route")
    @click.option("--reason", type=click.Choice(REASONS), help="Only those with this reason.")
    @click.option("--error", metavar="TEXT", help="Only those whose error contains this.")
    @click.option("--older-than", metavar="DURATION|TIME", help="Only those parked before then.")
    @click.option("--newer-than", metavar="DURATION|TIME", help="Only those parked since then.")
    @click.option("--id", "ids", metavar="ID", multiple=True, help="Only these message ids.")
    @click.option("--limit", type=click.IntRange(min=1), metavar="N", help="At most N.")
    @config_option
    @url_option
    @json_option
    @functools.wraps(function)
    def subcommand(
        route: str,
        reason: str | None,
        error: str | None,
        older_than: str | None,
        newer_than: str | None,
        ids: tuple[str, ...],
        limit: int | None,
        config_path: Path | None,
        url: str | None,
        **own: Any,
    ) -> None:
        if error == "":  # an unset shell variable must not choose everything
            raise click.UsageError("--error needs some text")
        ages = _unix_ms(older_than), _unix_ms(newer_than)
        selection = Selection(reason, error, frozenset(ids), *ages, limit)
        config = load_config(config_path)
        config.route(route)
        function(Request(load_settings(url=url), config, route, selection), **own)

    return subcommand


def _unix_ms(text: str | None) -> float | None:
    if text is None:
        return None
    when = parse_duration_or_time(text)
    return 1000 * (when.timestamp() if isinstance(when, datetime) else time.time() - when)


@click.group("parked")
def command() -> None:
    """Work with the messages that a route gave up on. Only replay and purge remove any."""


@command.command("list")
@with_filters
def list_(request: Request, as_json: bool) -> None:
    """Count them by reason and error, with their ages."""
    groups = request.run(Parked.groups)
    if as_json:
        print_json(parked_output.groups_as_json(request.route, groups))
    else:
        parked_output.show_groups(request.route, groups)


@command.command()
@with_filters
def show(request: Request, as_json: bool) -> None:
    """Print one that the filters choose, or as many as --id or --limit ask for."""
    tell = parked_output.show_message_as_json if as_json else parked_output.show_message
    limit = request.selection.limit or len(request.selection.ids) or 1
    if not request.run(lambda parked: parked.show(tell), limit=limit):
        raise TwopoolError(f"route {request.route} has no such parked message")


@command.command()
@with_filters
@click.option("--expired", is_flag=True, help="Also those past their deadline, which is dropped.")
def replay(request: Request, expired: bool, as_json: bool) -> None:
    """Send them to the secondary pool, with fresh attempts."""
    expired = expired or request.selection.reason == "expired"
    done = request.run(lambda parked: parked.replay(expired=expired))
    if as_json:
        print_json(done._asdict())
        return
    click.echo(f"Replayed {done.replayed:,} message(s) to the secondary pool.")
    if done.left_expired:
        click.echo(f"Left {done.left_expired:,} that expired; --expired replays those too.")


@command.command()
@with_filters
def export(request: Request, as_json: bool) -> None:
    """Print them as JSON Lines that `twopool publish` takes back. They stay parked."""
    try:
        count = request.run(lambda parked: parked.export(sys.stdout.buffer))
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise  # as after `| head`: click exits with status 1, and says nothing
    except OSError as error:
        raise TwopoolError(f"the export is incomplete: {error.strerror}") from None
    told = f"Exported {count:,} message(s). They are still parked."
    click.echo(json.dumps({"exported": count}) if as_json else told, err=True)


@command.command()
@with_filters
@click.option("--yes", is_flag=True, help="Do not ask first.")
def purge(request: Request, yes: bool, as_json: bool) -> None:
    """Delete them for good."""
    count = request.run(Parked.purge) if yes else _purge_if_confirmed(request)
    if as_json:
        print_json({"purged": count})
    else:
        click.echo(f"Deleted {count:,} message(s).")


def _purge_if_confirmed(request: Request) -> int:
    if not sys.stdin.isatty():
        raise click.UsageError("there is no terminal to ask on: give --yes to delete for good")
    groups = request.run(Parked.groups)
    if not (count := sum(group.count for group in groups)):
        return 0
    question = f"Delete {count:,} parked message(s) of route {request.route} for good?"
    click.confirm(question, abort=True, err=True)
    # What was parked while the question stood is not part of the answer.
    return request.run(Parked.purge, limit=count, newest=max(g.newest or 0 for g in groups))
