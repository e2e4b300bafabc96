"""Options that several commands share."""

from pathlib import Path

import click

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The routes.  [default: $TWOPOOL_CONFIG, or ./twopool.toml]",
)
url_option = click.option(
    "--url",
    metavar="URL",
    help="The broker; several with commas.  [default: $TWOPOOL_URL, or guest on localhost]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Report in JSON.")
