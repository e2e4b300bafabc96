"""`manage.py twopool ...`: the `twopool` command, with the project's settings."""

import argparse
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError, CommandParser

from twopool.cli import relay
from twopool.cli.main import LazyGroup, main
from twopool.config import load_config
from twopool.django import outbox

WORKER = "twopool.django.worker:app"


@click.command("relay")
@click.option("--database", metavar="ALIAS", help="The database whose outbox it reads.")
@relay.relay_options
def relay_command(database: str | None, config_path: Path | None, **options: Any) -> None:
    """Publish the committed rows of the project's outbox. Several relays may run."""
    relay.run(outbox.table(database), load_config(config_path), **options)


class _Group(LazyGroup):
    """The usual commands, but `relay` and `run` need no module's name."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] == "relay":
            return "relay", relay_command, args[1:]
        if args[0] == "run":
            return super().resolve_command(ctx, ["run", WORKER, *args[1:]])
        return super().resolve_command(ctx, args)


group = _Group(
    "twopool",
    main.commands,
    callback=main.callback,
    params=main.params,
    help=main.help,
    context_settings=main.context_settings,
)


class Command(BaseCommand):
    help = "Run twopool's worker, its relay or any other of its commands."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND ...")

    def handle(self, words: Sequence[str], **options: Any) -> None:
        """For `call_command`."""
        try:
            group.main(words, "manage.py twopool")
        except SystemExit as end:
            if end.code:
                status = end.code if isinstance(end.code, int) else 1
                raise CommandError(f"twopool exited with {end.code}", returncode=status) from None

    def run_from_argv(self, argv: list[str]) -> None:
        applied = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for option in ("--settings", "--pythonpath"):  # Django has acted on these already
            applied.add_argument(option)
        words = applied.parse_known_args(argv[2:])[1]
        if words[:1] == ["run"]:
            _become_worker(words[1:])
        group.main(words, f"{Path(argv[0]).name} twopool")


def _become_worker(words: list[str]) -> None:
    """A worker's main process holds none of the project's code, and this one has imported it."""
    standard = (sysconfig.get_path("stdlib"), *site.getsitepackages())
    added = [
        p for p in map(os.path.abspath, sys.path) if os.path.isdir(p) and not p.startswith(standard)
    ]
    os.environ["PYTHONPATH"] = os.pathsep.join(added)
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-m", "twopool", "run", WORKER, *words])
