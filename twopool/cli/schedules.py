"""`twopool schedules`."""

from datetime import UTC, datetime
from pathlib import Path

import click

from twopool.cli.options import config_option, json_option
from twopool.cli.output import print_json
from twopool.cli.table import show, table
from twopool.config import format_duration, load_config
from twopool.schedules.times import upcoming

_HEADINGS = ("Schedule", "Route", "When", "Zone", "Missed", "Next", "In")


@click.command("schedules")
@click.option(
    "--count",
    type=click.IntRange(1, 1000),
    default=3,
    show_default=True,
    metavar="N",
    help="How many times to show for each.",
)
@config_option
@json_option
def command(count: int, config_path: Path | None, as_json: bool) -> None:
    """Show when each schedule runs next. It reads only the configuration."""
    schedules, now = load_config(config_path).schedules, datetime.now(UTC)
    times = {name: upcoming(each, now, count) for name, each in schedules.items()}
    if as_json:
        listed = {
            name: {**each.model_dump(mode="json"), "next": [t.isoformat() for t in times[name]]}
            for name, each in schedules.items()
        }
        print_json({"schedules": listed})
        return
    rows = []
    for name, each in schedules.items():
        about = [name, each.route, each.timing, each.timezone, each.missed]
        for time in times[name]:
            wait = format_duration(round((time - now).total_seconds()))
            rows.append([*about, f"{time:%a} {time.isoformat(' ', 'seconds')}", wait])
            about = [""] * len(about)
    if rows:
        show(table(_HEADINGS, rows, left=range(6)))
    else:
        click.echo("There are no schedules. Add one, such as [schedules.nightly].")
