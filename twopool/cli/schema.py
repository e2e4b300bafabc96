"""`twopool schema`."""

import click

from twopool.cli.output import print_json
from twopool.config.schema import json_schema


@click.command("schema")
def command() -> None:
    """Print a JSON Schema of twopool.toml, for editors."""
    print_json(json_schema())
