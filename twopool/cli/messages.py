"""What `twopool parked` and `twopool waiting` share: the filters, `list`, `show` and `purge`."""

import asyncio
import errno
import functools
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, TypeVar

import click

from twopool.cli import messages_output
from twopool.cli.options import config_option, json_option, url_option
from twopool.cli.output import print_json
from twopool.cli.progress import Steps
from twopool.cli.times import parse_duration_or_time
from twopool.collector import collecting_every, skip_last_collection
from twopool.config import Config, Settings, load_config, load_settings
from twopool.errors import TwopoolError
from twopool.operate.live import open_namespace
from twopool.operate.messages.base import Messages
from twopool.operate.messages.selection import Selection, Where, check_field

T = TypeVar("T")
M = TypeVar("M", bound=Messages)

Command = Callable[..., None]

WHEN = "DURATION|TIME"


@dataclass(frozen=True)
class Request(Generic[M]):
    """Which messages a command line chose, and where they are."""

    kind: type[M]
    settings: Settings
    config: Config
    selection: Selection

    def run(self, work: Callable[[M], Awaitable[T]], selection: Selection | None = None) -> T:
        async def connected() -> T:
            _cancel_on_signals()
            async with open_namespace(self.settings, self.config, Steps()) as live:
                return await work(self.kind(live, selection or self.selection))

        skip_last_collection()
        try:
            with collecting_every(50_000):  # a page is thousands of objects, and none is in a cycle
                return asyncio.run(connected())
        except asyncio.CancelledError:
            raise click.Abort from None
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            raise TwopoolError(f"cannot write, so the result is incomplete: {error}") from None


def _cancel_on_signals() -> None:
    """As Ctrl-C does, so that what the command holds goes back in order."""
    if threading.current_thread() is threading.main_thread() and (task := asyncio.current_task()):
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:  # nohup has it ignored
                task.get_loop().add_signal_handler(number, task.cancel)


def filters(kind: type[Messages]) -> Callable[[Command], Command]:
    """The arguments that every subcommand shares reach it as one `Request`."""
    began = "parked" if kind.KIND == "parked" else "that began to wait"
    option = click.option
    options = [
        click.argument("route", required=False),
        option("--reason", type=click.Choice(kind.REASONS), help="Only those with this reason."),
        option("--error", metavar="TEXT", help="Only those whose error contains this."),
        option("--group", "groups", metavar="GROUP", multiple=True, help="Only these groups."),
        option(
            "--where",
            metavar="FIELD=VALUE",
            multiple=True,
            help="Only those with this value, as in header:tenant=c9 or json:customer.id=7.",
        ),
        option("--older-than", metavar=WHEN, help=f"Only those {began} before then."),
        option("--newer-than", metavar=WHEN, help=f"Only those {began} since then."),
        option("--id", "ids", metavar="ID", multiple=True, help="Only these message ids."),
        option("--limit", type=click.IntRange(min=1), metavar="N", help="At most N."),
    ]
    if kind.KIND == "waiting":
        options.append(option("--due-within", metavar=WHEN, help="Only those due by then."))

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def subcommand(config_path: Path | None, url: str | None, **given: Any) -> None:
            selection = _take_selection(given)
            config = load_config(config_path)
            if selection.route is not None:
                config.route(selection.route)
            function(Request(kind, load_settings(url=url), config, selection), **given)

        for add in reversed([*options, config_option, url_option, json_option]):
            subcommand = add(subcommand)
        return subcommand

    return decorate


def _take_selection(given: dict[str, Any]) -> Selection:
    if given["error"] == "":  # an unset shell variable must not choose everything
        raise click.UsageError("--error needs some text")
    return Selection(
        **{name: given.pop(name) for name in ("route", "reason", "error", "limit")},
        groups=frozenset(given.pop("groups")),
        ids=frozenset(given.pop("ids")),
        where=tuple(map(Where.parse, given.pop("where"))),
        before=_unix_ms(given.pop("older_than"), -1),
        after=_unix_ms(given.pop("newer_than"), -1),
        due_before=_unix_ms(given.pop("due_within", None), +1),
    )


def _unix_ms(text: str | None, direction: int) -> float | None:
    if text is None:
        return None
    when = parse_duration_or_time(text)
    at = when.timestamp() if isinstance(when, datetime) else time.time() + direction * when
    return 1000 * at


def add_shared_commands(group: click.Group, kind: type[Messages]) -> None:
    by_option = click.option(
        "--by",
        metavar="FIELD,...",
        default=",".join(kind.DEFAULT_BY),
        show_default=True,
        help="Count by these: route, reason, error, group, header:NAME or json:PATH.",
    )
    yes_option = click.option("--yes", is_flag=True, help="Do not ask first.")
    group.command("list")(filters(kind)(by_option(_copy(list_))))
    group.command("show")(filters(kind)(show))
    group.command("purge")(filters(kind)(yes_option(_copy(purge))))


def _copy(function: Command) -> Command:
    """Click notes options on the function, which two groups must not share."""
    return functools.wraps(function)(functools.partial(function))


def list_(request: Request[Messages], by: str, as_json: bool) -> None:
    """Count them by what they share. Without a ROUTE, in all routes."""
    fields = [field.strip() for field in by.split(",")]
    for field in fields:
        check_field(field)
    summary = request.run(lambda messages: messages.summary(fields))
    if as_json:
        print_json(messages_output.summary_as_json(summary, request.kind.KIND))
    else:
        messages_output.show_summary(summary, request.kind.KIND)


def show(request: Request[Messages], as_json: bool) -> None:
    """Print one that the filters choose, or as many as --id or --limit ask for."""
    chosen = request.selection
    tell = messages_output.show_message_as_json if as_json else messages_output.show_message
    few = replace(chosen, limit=chosen.limit or len(chosen.ids) or 1)
    # Printed once the broker has them back, since a pager may wait for a person.
    with request.run(Messages.snapshot, few) as snapshot:
        if not snapshot.page(Selection(), size=0).total:
            place = messages_output.place(chosen.route)
            raise TwopoolError(f"there is no such {request.kind.KIND} message in {place}")
        for message in snapshot:
            tell(message)
        if snapshot.left_out:
            raise TwopoolError(f"{snapshot.left_out:,} more are too many to show")


def purge(request: Request[Messages], yes: bool, as_json: bool) -> None:
    """Delete them for good."""
    if yes and request.selection.route is None and request.kind.KIND == "parked":
        # A script whose variable is unset must not delete every route's.
        raise click.UsageError("--yes needs a ROUTE")
    count = request.run(Messages.purge) if yes else _purge_if_confirmed(request)
    if as_json:
        print_json({"purged": count})
    else:
        click.echo(f"Deleted {count:,} message(s).")


def _purge_if_confirmed(request: Request[Messages]) -> int:
    if not sys.stdin.isatty():
        raise click.UsageError("there is no terminal to ask on: give --yes to delete for good")
    summary = request.run(lambda messages: messages.summary(["route"]))
    if not summary.total:
        return 0
    place = messages_output.place(request.selection.route)
    question = f"Delete {summary.total:,} {request.kind.KIND} message(s) of {place} for good?"
    click.confirm(question, abort=True, err=True)
    # What came while the question stood is not part of the answer.
    return request.run(Messages.purge, summary.counted())
