"""`twopool parked`."""

import json
import shutil
import sys
import tempfile
from contextlib import ExitStack
from io import BufferedReader

import click

from twopool.cli.messages import Request, add_shared_commands, filters
from twopool.cli.output import print_json
from twopool.errors import TwopoolError
from twopool.operate.parked.queue import Parked


@click.group("parked")
def command() -> None:
    """Work with the messages that routes gave up on. Only replay and purge remove any."""


add_shared_commands(command, Parked)


@command.command()
@filters(Parked)
@click.option("--expired", is_flag=True, help="Also those past their deadline, which is dropped.")
@click.option(
    "--from",
    "lines",
    type=click.File("rb"),
    metavar="FILE",
    help="Only those in this export, with any edits to their bodies; - is standard input.",
)
def replay(
    request: Request[Parked], expired: bool, lines: BufferedReader | None, as_json: bool
) -> None:
    """Send them to the secondary pool, with fresh attempts."""
    expired = expired or request.selection.reason == "expired"
    with ExitStack() as stack:
        edits = None
        if lines is not None:
            from twopool.operate.parked.edits import Edits

            edits = stack.enter_context(Edits())
            edits.load(lines, request.selection.route)
        done = request.run(lambda parked: parked.replay(expired=expired, edits=edits))
        unmatched = {} if edits is None else {"not_found": len(edits)}
    if as_json:
        print_json(done._asdict() | unmatched)
        return
    click.echo(f"Replayed {done.replayed:,} message(s) to the secondary pool.")
    if done.left_expired:
        click.echo(f"Left {done.left_expired:,} that expired; --expired replays those too.")
    if count := unmatched.get("not_found"):
        click.echo(f"Skipped {count:,} line(s) whose message is not parked, or was not chosen.")


@command.command()
@filters(Parked)
def export(request: Request[Parked], as_json: bool) -> None:
    """Print them as JSON Lines, for `replay --from` or `twopool publish`. They stay parked."""
    output = sys.stdout.buffer
    try:
        if output.seekable() and not output.isatty():
            count = request.run(lambda parked: parked.export(output))
        else:
            # The reader of a pipe may be slow, or be waiting for its own turn at the queue.
            with tempfile.TemporaryFile() as spool:
                count = request.run(lambda parked: parked.export(spool))
                spool.seek(0)
                shutil.copyfileobj(spool, output)
        output.flush()
    except BrokenPipeError:
        raise  # as after `| head`: click exits with status 1, and says nothing
    except OSError as error:
        raise TwopoolError(f"the export is incomplete: {error.strerror}") from None
    told = f"Exported {count:,} message(s). They are still parked."
    click.echo(json.dumps({"exported": count}) if as_json else told, err=True)
