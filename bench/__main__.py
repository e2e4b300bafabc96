"""The command line of `scripts/bench`."""

import os
import platform
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import click

from bench import page, results
from bench.arena import Arena, open_arena
from bench.entrants import Entrant
from bench.results import Entry, Results, Standings
from bench.scenes import GROUPS, SCENES, Scene
from bench.tables import table
from bench.trial import Trial, TrialError
from twopool.errors import TwopoolError

PACKAGES = (
    "aio-pika",
    "dramatiq",
    "faststream",
    "celery",
    "taskiq",
    "taskiq-aio-pika",
    "pika",
    "amqp",
    "uvloop",
)
QUICK = 0.15
ENOUGH_ROUNDS = 3
EVERYONE = {entrant.name for scene in SCENES.values() for entrant in scene.cast + scene.extras}
LISTING = "\b\n" + "\n".join(
    f"{group}: {' '.join(scene.name for scene in scenes)}" for group, scenes in GROUPS.items()
)


def play(arena: Arena, scene: Scene, cast: list[Entrant], rounds: int, scale: float) -> Standings:
    """In turns, so that a slow spell of the machine falls on everyone. A failure disqualifies."""
    standings = {entrant.name: Entry(role=entrant.role, rounds=[]) for entrant in cast}
    for entrant in cast * rounds:
        if entrant.name not in standings:
            continue
        try:
            with ExitStack() as stack:
                figures = scene.measure(Trial(arena, entrant, scene.job, scene.link, scale, stack))
        except (TrialError, OSError, subprocess.SubprocessError) as error:
            click.echo(f"{entrant.name} FAILED: {error}", err=True)
            del standings[entrant.name]
        else:
            rounded = {metric: round(value, 2) for metric, value in figures.items()}
            standings[entrant.name]["rounds"].append(rounded)
    return standings


def cast_of(scene: Scene, only: list[str], full: bool) -> list[Entrant]:
    if only:
        return [entrant for entrant in scene.cast + scene.extras if entrant.is_among(only)]
    return [*scene.cast, *(scene.extras if full else ())]


def describe_setting(record: Results) -> None:
    system = f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}"
    record["machine"] = f"{os.cpu_count()} cores for the broker and the contestant; {system}"
    record["packages"] = {name: version(name) for name in PACKAGES}
    plain = [entrant for entrant in SCENES["drain"].cast if "+" not in entrant.name]
    record["settings"] = {entrant.name: entrant.settings for entrant in plain}


def contestants(context: click.Context, option: click.Parameter, text: str | None) -> list[str]:
    choice = click.Choice(sorted(EVERYONE | {name.partition("+")[0] + "+" for name in EVERYONE}))
    return [choice.convert(name, option, context) for name in text.split(",")] if text else []


@click.command(epilog=LISTING)
@click.argument(
    "names", nargs=-1, metavar="[SCENE or GROUP]...", type=click.Choice([*GROUPS, *SCENES])
)
@click.option(
    "--only", metavar="A,B", callback=contestants, help="Only these; A+ is A and its variants."
)
@click.option("--rounds", type=click.IntRange(min=1), help="Turns for each contestant; 3 if unset.")
@click.option("--full", is_flag=True, help="Every peer in every scene, not only the fastest.")
@click.option("--quick", is_flag=True, help="One tiny round, to see that the scenes work.")
@click.option(
    "--out", type=click.Path(file_okay=False, exists=True, path_type=Path), help="Save here."
)
@click.option("--redraw", is_flag=True, help="Only write the page and chart from saved results.")
def main(
    names: tuple[str, ...],
    only: list[str],
    rounds: int | None,
    full: bool,
    quick: bool,
    out: Path | None,
    redraw: bool,
) -> None:
    """Measure twopool and its peers on a private broker; with no names, in every scene.

    After each scene, the results are merged into performance.json in the --out folder, and the page
    and chart beside it are written again. Without --out, that is docs/ if there are three rounds or
    more, and nowhere after a shorter or a quick run.
    """
    rounds = rounds or (1 if quick else ENOUGH_ROUNDS)
    folder = out or page.PAGE.parent
    keep = out or (rounds >= ENOUGH_ROUNDS and not quick)
    file = folder / "performance.json"
    record = results.load(file)
    if redraw:
        if not record["brokers"]:
            raise click.UsageError(f"{file} has no results yet")
        page.write(record, folder)
        return
    describe_setting(record)
    chosen = [scene for name in names or GROUPS for scene in GROUPS.get(name) or [SCENES[name]]]
    casts = [(scene, cast) for scene in chosen if (cast := cast_of(scene, only, full))]
    complete = True
    with open_arena() as arena:
        scenes = record["brokers"].setdefault(arena.node.version, {})
        click.echo(f"RabbitMQ {arena.node.version}; {record['machine']}")
        for scene, cast in casts:
            click.secho(f"\n{scene.name}: {scene.title}", bold=True)
            began = time.monotonic()
            standings = play(arena, scene, cast, rounds, QUICK if quick else 1)
            complete &= len(standings) == len(cast)
            if standings:
                scenes.setdefault(scene.name, {}).update(standings)
                click.echo(table(standings, {} if scene.name == "idle" else scenes.get("idle", {})))
            if standings and keep:
                results.save(file, record)
                page.write(record, folder)
            click.echo(f"{scene.name} took {time.monotonic() - began:.0f} s")
    click.echo(f"\nSaved in {file}" if keep else "\nNot saved: too short a run, and no --out")
    sys.exit(not complete)


try:
    main(prog_name="scripts/bench")
except TwopoolError as error:
    sys.exit(f"Error: {error}")
