"""`twopool resume`."""

from dataclasses import asdict
from pathlib import Path

import click

from twopool.cli.options import config_option, json_option, url_option
from twopool.cli.output import print_json
from twopool.cli.pause import group_option, on_broker, pool_option
from twopool.clock import Clock
from twopool.fleet.pauses import PauseRecord
from twopool.operate.notices import describe_pause
from twopool.operate.pauses import resume
from twopool.text import safe


@click.command("resume")
@click.argument("route")
@pool_option
@group_option
@config_option
@url_option
@json_option
def command(
    route: str,
    pool: str | None,
    group: str | None,
    config_path: Path | None,
    url: str | None,
    as_json: bool,
) -> None:
    """Lift a pause. That of a group is lifted only with --group."""
    done = on_broker(config_path, url, lambda live: resume(live, route, pool, group))
    if as_json:
        print_json(asdict(done))
        return
    lines = [f"Resumed {each}." for each in done.lifted]
    lines = lines or [f"There was no pause of {PauseRecord(route, pool, group)}."]
    lines += [f"Still, {describe_pause(each, Clock().unix_ms())}." for each in done.left]
    click.echo("\n".join(map(safe, lines)))
