"""The `twopool` command. A subcommand's module is imported only when it runs."""

import errno
import importlib
import logging
from typing import Any

import click

from twopool.cli.output import safe
from twopool.collector import collecting_every
from twopool.errors import TwopoolError
from twopool.init import fork_if_first_process

COMMANDS = {
    "init": "Write a commented twopool.toml and a handler file.",
    "declare": "Create, preview, verify or change the topology.",
    "run": "Run the worker.",
    "publish": "Publish one message, or JSON Lines from standard input.",
    "relay": "Publish the committed rows of an outbox.",
    "status": "Show depth, consumers and waiting messages.",
    "workers": "Show each running worker, and what it is doing.",
    "pause": "Stop a route's work on every worker.",
    "resume": "Lift a pause.",
    "schedules": "Show when each schedule runs next.",
    "parked": "List, show, replay, export or purge parked messages.",
    "waiting": "List, show, run or purge retries and scheduled messages.",
    "console": "Show and do all of this in a browser.",
    "analyze": "Measure redundant work and recommend settings.",
    "export": "Print the topology for other tools.",
    "schema": "Print a JSON Schema of twopool.toml, for editors.",
    "broker": "Start a private, throwaway RabbitMQ on loopback.",
}


class LazyGroup(click.Group):
    """Holds stand-ins that have only a summary, which is all that help and completion need."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            with collecting_every(1_000_000):  # importing makes many objects, and little garbage
                command = importlib.import_module(f"twopool.cli.{name}").command
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        fork_if_first_process()
        try:
            return super().invoke(ctx)
        except TwopoolError as error:
            click.echo(f"Error: {safe(str(error))}", err=True)
            ctx.exit(error.exit_status)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise click.ClickException(f"cannot write: {error.strerror}") from None


@click.group(
    "twopool",
    cls=LazyGroup,
    commands=[click.Command(name, short_help=summary) for name, summary in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="twopool", message="%(package)s %(version)s")
def main() -> None:
    """A RabbitMQ worker runtime in which fresh messages never wait behind retries.

    Exit status: 0 done, 1 failed, 2 bad usage or configuration, 3 the broker's topology differs.
    """
    for library in ("aiormq", "aio_pika"):  # twopool tells their faults itself, in one line
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)
