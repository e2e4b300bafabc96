"""`twopool export`."""

from pathlib import Path

import click

from twopool.cli.options import config_option, url_option
from twopool.cli.output import print_json
from twopool.config import load_config, load_settings, vhost
from twopool.topology import export


@click.command("export")
@click.option(
    "--format",
    "form",
    type=click.Choice(["definitions", "mermaid"]),
    default="definitions",
    show_default=True,
    help="RabbitMQ definitions for the URL's vhost, or a Mermaid flowchart.",
)
@config_option
@url_option
def command(form: str, config_path: Path | None, url: str | None) -> None:
    """Print the topology for other tools. The broker is not contacted."""
    config = load_config(config_path)
    if form == "mermaid":
        click.echo(export.mermaid(config))
    else:
        print_json(export.definitions(config, vhost(load_settings(url=url).urls[0])))
