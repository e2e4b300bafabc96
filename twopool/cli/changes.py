"""How `twopool declare` tells what it did, or would do."""

from collections import Counter
from collections.abc import Sequence

import click

from twopool.cli.output import safe
from twopool.config import Config, Schedule, format_duration
from twopool.operate.reconcile import Outcome
from twopool.policy.ladder import LEVELS
from twopool.topology.drift import Action, Change
from twopool.topology.names import Names

_LOOKS = {  # sign, colour, still to do, done
    Action.CREATE: ("+", "green", "to create", "created"),
    Action.REPLACE: ("~", "yellow", "to replace with --migrate", "replaced"),
    Action.REMOVE: ("-", "red", "to remove with --migrate", "removed"),
    Action.ATTEND: ("!", "magenta", "for you to attend to", "resolved"),
}
_UNCHECKED = "bindings, policies and leftovers of removed routes"


def show(config: Config, outcome: Outcome, *, looking: bool, adopted: str | None) -> None:
    drift, left = outcome.drift, outcome.drift.changes()
    if outcome.done:
        _list(config, outcome.done)
        click.echo(f"Done: {_tally(outcome.done, done=True)}.")
    elif not (looking or outcome.strays or outcome.adopted):
        click.echo("Nothing changed.")
    if outcome.strays:
        click.echo(f"Returned {outcome.strays:,} stray message(s) to their routes.")
    if adopted:
        moved = f"Moved {outcome.adopted:,} message(s) from {adopted} to the secondary pool."
        click.echo(safe(f"{moved} Delete that queue once no producer publishes to it by name."))
    if left:
        _list(config, left)
        click.echo(f"Plan: {_tally(left, done=False)}, {drift.unchanged} unchanged.")
    elif looking:
        click.echo(f"No differences: {drift.unchanged} unchanged.")
    if drift.unchecked:
        click.echo(safe(f"Not checked: {_UNCHECKED}, because {drift.unchecked}."))
    for name, route in config.routes.items():
        click.echo(f"Route {name} {_retries(route.retry)}.")


def as_json(config: Config, outcome: Outcome) -> dict[str, object]:
    return {
        "done": [change._asdict() for change in outcome.done],
        "differences": [change._asdict() for change in outcome.drift.changes()],
        "not_checked": outcome.drift.unchecked and f"{_UNCHECKED}: {outcome.drift.unchecked}",
        "strays_returned": outcome.strays,
        "adopted": outcome.adopted,
        "routes": {
            name: {"attempts": route.retry.attempts, "retry_seconds": route.retry.span()}
            for name, route in config.routes.items()
        },
    }


def _list(config: Config, changes: Sequence[Change]) -> None:
    for change in _ladder_as_one(Names(config.namespace), changes):
        sign, colour, *_ = _LOOKS[change.action]
        click.secho(f"  {sign} {change.kind:<8}  {safe(change.name)}", fg=colour)
        for detail in change.details:
            click.echo(f"      {safe(detail)}")


def _ladder_as_one(names: Names, changes: Sequence[Change]) -> Sequence[Change]:
    levels = tuple(map(names.level, range(LEVELS)))
    rungs = [c for c in changes if c.action is Action.CREATE and c.name.startswith(levels)]
    if len(rungs) < LEVELS + 2 * len(names.ladder_queues):  # exchanges, queues and bindings
        return changes
    whole = Change(Action.CREATE, "ladder", f"{levels[0]} to {levels[-1]}")
    return [whole if c is rungs[0] else c for c in changes if c not in rungs[1:]]


def _tally(changes: Sequence[Change], *, done: bool) -> str:
    counts = Counter(change.action for change in changes)
    return ", ".join(
        f"{count} {_LOOKS[action][3 if done else 2]}" for action, count in counts.items()
    )


def _retries(schedule: Schedule) -> str:
    if schedule.attempts == 1:
        return "parks a message on its first failure"
    span = format_duration(schedule.span())
    return f"retries for about {span}, and parks after {schedule.attempts:,} attempts"
