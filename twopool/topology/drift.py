"""How the broker differs from the configuration, and how that reads as a list of changes."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from twopool.broker.port import Binding, Exchange, Queue
from twopool.topology.conflict import Conflict
from twopool.topology.plan import Item
from twopool.topology.policies import Weakening


class Action(StrEnum):
    CREATE = "create"
    REPLACE = "replace"  # this one and the next need --migrate
    REMOVE = "remove"
    ATTEND = "attend"  # twopool will not do it: a person must


class Change(NamedTuple):
    action: Action
    kind: str
    name: str
    details: tuple[str, ...] = ()


@dataclass
class Drift:
    missing: list[Item] = field(default_factory=list)
    outdated: list[Conflict] = field(default_factory=list)  # routes' queues
    foreign: list[Conflict] = field(default_factory=list)  # exchanges and shared queues
    unfinished: list[str] = field(default_factory=list)  # routes with a marker
    stale: list[Binding] = field(default_factory=list)
    leftovers: list[Exchange | Queue] = field(default_factory=list)  # of removed routes
    awaited: list[str] = field(default_factory=list)  # bound exchanges that do not exist
    weakened: dict[Weakening, list[str]] = field(default_factory=dict)
    unchanged: int = 0
    unchecked: str | None = None  # why only AMQP was asked

    def changes(self) -> list[Change]:
        cut_short = ("its migration is running, or was cut short",)
        removed = ("its route, or the setting that it served, is not in the configuration",)
        return [
            *(_change(Action.CREATE, item) for item in self.missing),
            *(_change(Action.REPLACE, each.item, *each.differences) for each in self.outdated),
            *(Change(Action.REPLACE, "route", route, cut_short) for route in self.unfinished),
            *(_change(Action.REMOVE, binding) for binding in self.stale),
            *(_change(Action.REMOVE, item, *removed) for item in self.leftovers),
            *(_change(Action.ATTEND, each.item, *each.differences) for each in self.foreign),
            *(
                Change(Action.ATTEND, "exchange", name, ("a route binds it, but it is missing",))
                for name in self.awaited
            ),
            *(_policy(weakening, names) for weakening, names in self.weakened.items()),
        ]


def _change(action: Action, item: Item, *details: object) -> Change:
    if isinstance(item, Binding):
        name = f"{item.exchange} -> {item.queue}" + (f" ({item.key})" if item.key else "")
    else:
        name = item.name
    return Change(action, type(item).__name__.lower(), name, tuple(map(str, details)))


def _policy(weakening: Weakening, names: list[str]) -> Change:
    policy, key, value, harm = weakening
    where = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
    return Change(Action.ATTEND, "policy", policy, (f"{key} = {value} on {where}: {harm}",))
