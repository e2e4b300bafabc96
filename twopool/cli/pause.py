"""`twopool pause`, and what `twopool resume` shares with it."""

from dataclasses import asdict
from pathlib import Path

import click

from twopool.cli.live import on_broker
from twopool.cli.options import config_option, json_option, url_option
from twopool.cli.output import print_json
from twopool.config import format_duration, load_config, load_settings, parse_duration
from twopool.operate.pauses import pause
from twopool.text import safe

pool_option = click.option(
    "--pool", type=click.Choice(["primary", "secondary"]), help="Only this pool."
)
group_option = click.option("--group", metavar="G", help="Only this group's messages.")


@click.command("pause")
@click.argument("route")
@pool_option
@group_option
@click.option("--for", "span", metavar="DURATION", help="End it by itself, as after 30m.")
@config_option
@url_option
@json_option
def command(
    route: str,
    pool: str | None,
    group: str | None,
    span: str | None,
    config_path: Path | None,
    url: str | None,
    as_json: bool,
) -> None:
    """Stop a route's work on every worker, also on those that start later.

    Runs that have begun finish. The rest waits in the broker, and spends no attempt.
    """
    seconds = None if span is None else parse_duration(span)
    settings, config = load_settings(url=url), load_config(config_path)
    made = on_broker(settings, config, lambda live: pause(live, route, pool, group, seconds))
    if as_json:
        print_json(asdict(made))
    else:
        end = "until it is resumed" if seconds is None else f"for {format_duration(seconds)}"
        click.echo(safe(f"Paused {made} {end}."))
