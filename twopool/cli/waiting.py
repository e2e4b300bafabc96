"""`twopool waiting`."""

import click

from twopool.cli.messages import Request, add_shared_commands, filters
from twopool.cli.output import print_json
from twopool.operate.waiting.ladder import Waiting
from twopool.operate.waiting.stopped import WaitingOrStopped


@click.group("waiting")
def command() -> None:
    """Work with retries, scheduled messages and those of stopped groups.

    Only run and purge change any.
    """


add_shared_commands(command, WaitingOrStopped)


@command.command()
@filters(Waiting)
def run(request: Request[Waiting], as_json: bool) -> None:
    """Make them due now, in the secondary pool. They keep their attempts."""
    count = request.run(Waiting.run)
    if as_json:
        print_json({"run": count})
    else:
        click.echo(f"Sent {count:,} message(s) to the secondary pool.")
