"""`twopool publish`."""

import os
import sys
from dataclasses import asdict
from io import BufferedReader
from pathlib import Path
from typing import Literal, cast

import click

from twopool.cli.options import config_option, json_option, url_option
from twopool.cli.output import print_json, safe
from twopool.cli.times import A_TIME, parse_duration_or_time, parse_time
from twopool.config import load_config, load_settings, parse_duration
from twopool.errors import ConfigError, InvalidBody, TwopoolError
from twopool.operate.publish import (
    CONFIRM_SECONDS,
    JSON,
    LARGEST_BODY,
    Account,
    LinePublisher,
    read_json,
)
from twopool.publisher import Options, Publisher
from twopool.topology.names import Names


@click.command("publish")
@click.argument("route")
@click.argument("body", default="-")
@click.option("--delay", metavar="DURATION", help="Run it this much later.")
@click.option("--at", metavar="TIME", help=f"Run it at {A_TIME}.")
@click.option("--expires", metavar="DURATION|TIME", help="Past this, park it and do not run it.")
@click.option("--pool", type=click.Choice(["primary", "secondary"]), help="Run it in this pool.")
@click.option("--key", help="Copies with the same key fold, on a route that folds.")
@click.option("--group", help="Whose message it is, on a route with groups.")
@click.option("--header", "headers", metavar="NAME=VALUE", multiple=True, help="A text header.")
@click.option("--message-id", metavar="ID", help="For one message.  [default: a random one]")
@click.option("--content-type", metavar="TYPE", help=f"[default: {JSON}, unless --raw]")
@click.option("--raw", is_flag=True, help="BODY, or all of the input, is one body of any bytes.")
@click.option("--verbatim", is_flag=True, help="Every line is a body, even an exported one.")
@config_option
@url_option
@json_option
def command(
    route: str,
    body: str,
    delay: str | None,
    at: str | None,
    expires: str | None,
    pool: Literal["primary", "secondary"] | None,
    key: str | None,
    group: str | None,
    headers: tuple[str, ...],
    message_id: str | None,
    content_type: str | None,
    raw: bool,
    verbatim: bool,
    config_path: Path | None,
    url: str | None,
    as_json: bool,
) -> None:
    """Publish BODY, or else each line of JSON on standard input, and wait for the confirms.

    Lines from `twopool parked export` go back as the messages that they hold.
    """
    if delay and at:
        raise click.UsageError("give --delay or --at, not both")
    options = Options(
        delay=None if delay is None else parse_duration(delay),
        at=None if at is None else parse_time(at),
        expires=None if expires is None else parse_duration_or_time(expires),
        pool=pool,
        key=key,
        group=group,
        headers=dict(map(_header, headers)),
        message_id=message_id,
        content_type=content_type,
    )
    settings, config = load_settings(url=url), load_config(config_path)
    config.route(route)
    if body != "-" or raw:
        options["content_type"] = content_type or (None if raw else JSON)
        publisher = Publisher(config.namespace, url, timeout=CONFIRM_SECONDS)
        sent = publisher.publish_sync(route, _one_body(body, raw), **options)
        if as_json:
            print_json({"published": 1, "message_id": sent})
        else:
            click.echo(safe(f"Published 1 message, with the id {sent}."))
        return
    if message_id is not None:
        raise click.UsageError("--message-id is for one BODY: each line gets an id of its own")
    lines = LinePublisher(settings, Names(config.namespace), route, options, verbatim=verbatim)
    _tell(lines.publish(_input()), as_json)


def _input() -> BufferedReader:
    if sys.stdin.isatty():
        raise click.UsageError("give a BODY, or pipe the messages in")
    return cast(BufferedReader, sys.stdin.buffer)


def _one_body(argument: str, raw: bool) -> bytes:
    body = _input().read(LARGEST_BODY + 1) if argument == "-" else os.fsencode(argument)
    if len(body) > LARGEST_BODY:
        raise ConfigError(f"the body is over the limit of {LARGEST_BODY >> 20} MiB")
    if not raw:
        try:
            read_json(body, "check the shell's quoting, or send it as it is with --raw")
        except InvalidBody as error:
            raise ConfigError(str(error)) from None
    return body


def _header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ConfigError(f"--header {text[:80]!r}: write NAME=VALUE")
    return name, value


def _tell(account: Account, as_json: bool) -> None:
    if as_json:
        print_json(asdict(account))
    elif account.error is None:
        click.echo(f"Published {account.published:,} message(s).")
    if account.error is not None:
        raise TwopoolError(f"line {account.stopped_at}: {account.error}. {_how_far(account)}")


def _how_far(account: Account) -> str:
    before = f"Published the {account.published:,} message(s) before that line"
    if account.in_doubt is None:
        return f"{before}, and none from it on." if account.published else "Nothing was published."
    first, last = account.in_doubt
    which = f"Line {first}" if first == last else f"Lines {first} to {last}"
    return f"{before}. {which} may have been published too, but no other."
