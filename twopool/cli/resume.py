"""`twopool resume`."""

from dataclasses import asdict
from pathlib import Path

import click

from twopool.cli.live import on_broker
from twopool.cli.options import config_option, json_option, url_option
from twopool.cli.output import print_json
from twopool.cli.pause import group_option, pool_option
from twopool.clock import Clock
from twopool.config import load_config, load_settings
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
    settings, config = load_settings(url=url), load_config(config_path)
    done = on_broker(settings, config, lambda live: resume(live, route, pool, group))
    if as_json:
        print_json(asdict(done))
        return
    lines = [f"Resumed {each}." for each in done.lifted]
    lines = lines or [f"There was no pause of {PauseRecord(route, pool, group)}."]
    lines += [f"Still, {describe_pause(each, Clock().unix_ms())}." for each in done.left]
    click.echo("\n".join(map(safe, lines)))
