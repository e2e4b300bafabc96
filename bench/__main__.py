"""The command line of `scripts/bench`."""

import os
import platform
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.metadata import version

import click

from bench import page, results
from bench.arena import Arena, open_arena
from bench.entrants import Entrant
from bench.results import Entry, Results, Standings
from bench.scenes import BY_DEFAULT, GROUPS, SCENES, Scene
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
FULL_ROUNDS = 3
FAR_BEHIND = 4  # times as slow as the first contestant
EVERYONE = {entrant.name for scene in SCENES.values() for entrant in scene.cast + scene.extras}
LISTING = "\b\n" + "\n".join(
    f"{group}: {' '.join(scene.name for scene in scenes)}" for group, scenes in GROUPS.items()
)


def is_far_behind(standings: Standings, name: str) -> bool:
    """Such a contestant gets one round, since more would not change its place."""
    first, own = next(iter(standings.values()))["rounds"], standings[name]["rounds"]
    return bool(own) and "rate" in own[0] and own[0]["rate"] * FAR_BEHIND < first[0]["rate"]


def play(arena: Arena, scene: Scene, cast: list[Entrant], rounds: int, scale: float) -> Standings:
    """In turns, so that a slow spell of the machine falls on everyone. A failure disqualifies."""
    standings = {entrant.name: Entry(role=entrant.role, rounds=[]) for entrant in cast}
    for entrant in cast * rounds:
        if entrant.name not in standings or is_far_behind(standings, entrant.name):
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
    by_module: dict[str, Entrant] = {}
    for scene in SCENES.values():
        for entrant in scene.cast + scene.extras:
            by_module.setdefault(entrant.module, entrant)
    record["settings"] = {entrant.name: entrant.settings for entrant in by_module.values()}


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
@click.option("--rounds", type=click.IntRange(min=1), help="Turns for each contestant.")
@click.option("--full", is_flag=True, help="Every scene and every peer, three rounds each.")
@click.option("--quick", is_flag=True, help="One tiny round, to see that the scenes work.")
@click.option("--save", is_flag=True, help="Record each scene, and write the tables and the page.")
@click.option("--redraw", is_flag=True, help="Only write the tables and the page again.")
def main(
    names: tuple[str, ...],
    only: list[str],
    rounds: int | None,
    full: bool,
    quick: bool,
    save: bool,
    redraw: bool,
) -> None:
    """Measure twopool and its peers on a private broker.

    With no names, it runs every group but `variations` and `commands`. The longest scenes run only
    when they are named, or with --full.
    """
    record = results.load()
    if redraw:
        if not record["brokers"]:
            raise click.UsageError(f"{results.FILE} has no results yet")
        page.write(record)
        return
    if save and quick:
        raise click.UsageError("a --quick run is too short to --save")
    describe_setting(record)
    rounds = rounds or (1 if quick else FULL_ROUNDS if full else None)
    wanted = names or (GROUPS if full else BY_DEFAULT)
    chosen = [scene for name in wanted for scene in GROUPS.get(name) or [SCENES[name]]]
    casts = [
        (s, cast)
        for s in chosen
        if (cast := cast_of(s, only, full or (s.name in names and s.is_whole_when_named)))
    ]
    complete = True
    with open_arena() as arena:
        scenes = record["brokers"].setdefault(arena.node.version, {})
        click.echo(f"RabbitMQ {arena.node.version}; {record['machine']}")
        for scene, cast in casts:
            click.secho(f"\n{scene.name}: {scene.title}", bold=True)
            began = time.monotonic()
            standings = play(arena, scene, cast, rounds or scene.rounds, QUICK if quick else 1)
            complete &= len(standings) == len(cast)
            if standings:
                scenes[scene.name] = standings
                click.echo(table(standings, {} if scene.name == "idle" else scenes.get("idle", {})))
            if standings and save:
                results.save(record)
            click.echo(f"{scene.name} took {time.monotonic() - began:.0f} s")
    if save and scenes:
        page.write(record)
    sys.exit(not complete)


try:
    main(prog_name="scripts/bench")
except TwopoolError as error:
    sys.exit(f"Error: {error}")
