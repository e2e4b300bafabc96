"""`twopool broker`."""

import json
import signal
from contextlib import suppress

import click

from twopool.devbroker.node import throwaway_node


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the addresses as one JSON object.")
def command(as_json: bool) -> None:
    """Run a private throwaway RabbitMQ on loopback, and print its URL.

    It runs until Ctrl-C, and its data goes with it. TWOPOOL_TEST_BROKER picks the broker: the path
    of a rabbitmq-server, or a container image.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), throwaway_node() as node:
        if as_json:
            facts = ("url", "management_url", "version", "log_file")
            click.echo(json.dumps({fact: str(getattr(node, fact)) for fact in facts}))
        else:
            click.echo(f"export TWOPOOL_URL={node.url}")
            click.echo(f"export TWOPOOL_MANAGEMENT_URL={node.management_url}")
        click.echo(f"RabbitMQ {node.version} is running. Ctrl-C throws it away.", err=True)
        while True:
            signal.pause()
