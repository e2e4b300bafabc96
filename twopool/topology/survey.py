"""Finding the drift: through the management API, or else as far as AMQP can. It changes nothing."""

import asyncio
from collections.abc import Iterable

from twopool.broker.management import Management, NoManagement, Record
from twopool.broker.port import Admin, Binding, Exchange, Queue
from twopool.config import Config
from twopool.topology import plan
from twopool.topology.conflict import Conflict, compare, declare_or_compare
from twopool.topology.declare import is_migrating
from twopool.topology.drift import Drift
from twopool.topology.names import Names
from twopool.topology.policies import Policies

# These say where a queue's replicas live, which is the operator's business.
_PLACEMENT = ("x-quorum-initial-group-size", "x-quorum-target-group-size", "x-queue-leader-locator")


async def survey(admin: Admin, management: Management, config: Config) -> Drift:
    try:
        return await asyncio.to_thread(_through_management, management, config)
    except NoManagement as error:
        drift = await _through_amqp(admin, config)
        drift.unchecked = str(error)
    names = Names(config.namespace)
    drift.unfinished = [name for name in config.routes if await is_migrating(admin, names, name)]
    drift.awaited = [name for name in _bound(config) if not await admin.has_exchange(name)]
    return drift


def _bound(config: Config) -> list[str]:
    """The exchanges that routes bind and others declare."""
    bound = {bind.exchange for route in config.routes.values() for bind in route.bind}
    return sorted(bound - {Names(config.namespace).exchange})


def queue_bindings(management: Management) -> list[Binding]:
    """Every queue is also bound to the nameless exchange, which cannot be undone."""
    return [
        Binding(each["source"], each["destination"], each["routing_key"], each["arguments"])
        for each in management.bindings()
        if each["source"] and each["destination_type"] == "queue"
    ]


def _through_management(management: Management, config: Config) -> Drift:
    drift, names, items = Drift(), Names(config.namespace), plan.everything(config)
    live = {
        Exchange: {each["name"]: _exchange_facts(each) for each in management.exchanges()},
        Queue: {each["name"]: _queue_facts(each) for each in management.queues()},
    }
    drift.unfinished = [name for name in config.routes if names.marker(name) in live[Exchange]]
    drift.awaited = [name for name in _bound(config) if name not in live[Exchange]]
    bindings = queue_bindings(management)
    for item in items:
        if isinstance(item, Binding):
            _count(drift, item, item in bindings)
        elif (facts := live[type(item)].get(item.name)) and (conflict := compare(item, facts)):
            _add_conflict(drift, names, conflict)
        else:
            _count(drift, item, facts is not None)

    planned = {item.name for item in items if isinstance(item, Queue)}

    def is_removed(name: str) -> bool:
        route = names.route_of(name)
        is_unused = ":" in name and name.removesuffix(".holding") not in planned
        return route is not None and (route not in config.routes or is_unused)

    drift.leftovers += [
        Queue(name)
        for name, facts in live[Queue].items()
        if is_removed(name) and plan.DURABLE.items() <= facts.items()
    ]
    drift.leftovers += [
        Exchange(name, facts["type"])
        for name, facts in live[Exchange].items()
        if is_removed(name) and name == names.marker(str(names.route_of(name)))
    ]
    ours = {item.name for item in (*items, *drift.leftovers) if isinstance(item, Queue)}
    drift.stale = [each for each in bindings if each.queue in ours and each not in items]
    _find_policies(drift, management, (item for item in items if not isinstance(item, Binding)))
    return drift


def _find_policies(drift: Drift, management: Management, items: Iterable[Exchange | Queue]) -> None:
    policies = Policies.read(management)
    for item in items:
        for weakening in policies.weakenings(item):
            drift.weakened.setdefault(weakening, []).append(item.name)


async def _through_amqp(admin: Admin, config: Config) -> Drift:
    drift, names = Drift(), Names(config.namespace)
    absent: set[tuple[type, str]] = set()
    for item in plan.everything(config):
        if isinstance(item, Binding):  # invisible, but surely missing if one of its ends is
            if absent & {(Exchange, item.exchange), (Queue, item.queue)}:
                drift.missing.append(item)
        elif not await (admin.has_queue if type(item) is Queue else admin.has_exchange)(item.name):
            absent.add((type(item), item.name))
            drift.missing.append(item)
        elif conflict := await declare_or_compare(admin, item):
            _add_conflict(drift, names, conflict)
        else:
            drift.unchanged += 1
    return drift


def _count(drift: Drift, item: plan.Item, exists: bool) -> None:
    if exists:
        drift.unchanged += 1
    else:
        drift.missing.append(item)


def _add_conflict(drift: Drift, names: Names, conflict: Conflict) -> None:
    (drift.outdated if names.route_of(conflict.item.name) else drift.foreign).append(conflict)


def _exchange_facts(record: Record) -> Record:
    own = {key: record[key] for key in ("durable", "auto_delete", "type", "internal")}
    return {**own, **record["arguments"]}


def _queue_facts(record: Record) -> Record:
    own = {key: record[key] for key in ("durable", "auto_delete")}
    arguments = {key: value for key, value in record["arguments"].items() if key not in _PLACEMENT}
    return {**own, **arguments, "x-queue-type": record["type"]}
