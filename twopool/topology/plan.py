"""From settings to exchanges, queues and bindings. A target always comes before its sources."""

from twopool.broker.port import Arguments, Binding, Exchange, Queue
from twopool.config import Config, Route
from twopool.headers import QueueRole, level_header
from twopool.policy import ladder
from twopool.topology.names import OVERFLOW_QUEUES, STOPPED, Names, journal, overflow

Item = Exchange | Queue | Binding

TTL = "x-message-ttl"
# Left unset, the limit is 20 from RabbitMQ 4.0; and on 3.10, -1 does not mean unlimited.
NO_DELIVERY_LIMIT = 2**31 - 1
DURABLE: Arguments = {"x-queue-type": "quorum", "x-delivery-limit": NO_DELIVERY_LIMIT}


def everything(config: Config) -> list[Item]:
    names = Names(config.namespace)
    items = shared(names)
    for name, route in config.routes.items():
        items += for_route(names, name, route) + subscriptions(names, name, route)
    return items


def shared(names: Names) -> list[Item]:
    """What all of a namespace's routes use."""
    items: list[Item] = [
        Exchange(names.exchange, "direct"),
        Exchange(names.fleet, "fanout"),
        Exchange(names.stray, "fanout"),
        Queue(names.stray, DURABLE),
        Binding(names.stray, names.stray),
        Exchange(names.dlx, "direct", {"alternate-exchange": names.stray}),
    ]
    items += [Exchange(names.answers, "direct"), Queue(names.workers, DURABLE)]
    for name in (names.pauses, names.schedules, names.looks):
        items += [Exchange(name, "fanout"), Queue(name, DURABLE), Binding(name, name)]
    exchange, key = names.to_cancels
    items += [Queue(names.cancels, DURABLE), Binding(exchange, names.cancels, key)]
    below = names.dlx
    for level in range(ladder.LEVELS):
        name = names.level(level)
        items.append(Exchange(name, "headers", {"alternate-exchange": below}))
        for mark, queue in names.level_queues(level).items():
            onward = _dead_letters_to(names.dlx if mark in ladder.LAST_HOPS else below)
            items += [
                Queue(queue, {**onward, TTL: ladder.ttl_ms(level)}),
                Binding(name, queue, arguments={"x-match": "all", level_header(level): mark.value}),
            ]
        below = name
    return items


def for_route(names: Names, name: str, route: Route) -> list[Item]:
    """A route's queues, and their bindings within the namespace."""
    to_parked = _dead_letters_to(names.exchange, names.key(name, QueueRole.PARKED))
    to_secondary = _dead_letters_to(names.dlx, name)
    if route.primary.demote_after:
        to_secondary[TTL] = round(route.primary.demote_after * 1000)
    items: list[Item] = []
    for role, arguments in (
        (QueueRole.PARKED, DURABLE),
        (QueueRole.SUSPECT, to_parked),
        (QueueRole.SECONDARY, to_parked),
        (QueueRole.PRIMARY, to_secondary),
    ):
        queue = names.queue(name, role)
        items += [Queue(queue, arguments), Binding(names.exchange, queue, names.key(name, role))]
        if role is QueueRole.SECONDARY:
            items.append(Binding(names.dlx, queue, name))
    for further, role in further_queues(name, route):
        queue = names.queue(further, role)
        items += [Queue(queue, to_parked), Binding(names.exchange, queue, names.key(further, role))]
    return items


def further_queues(name: str, route: Route) -> list[tuple[str, QueueRole]]:
    """Those that only some settings need, each as the route and role that it is named for."""
    if route.order:
        names = [journal(name), *(overflow(name, n) for n in range(OVERFLOW_QUEUES))]
        return [(each, QueueRole.PRIMARY) for each in names]
    return overflow_queues(name) if route.group else []


def overflow_queues(name: str) -> list[tuple[str, QueueRole]]:
    """All that a route can have."""
    numbers = {QueueRole.PRIMARY: OVERFLOW_QUEUES, QueueRole.SECONDARY: STOPPED + 1}
    return [(overflow(name, n), role) for role, count in numbers.items() for n in range(count)]


def subscriptions(names: Names, name: str, route: Route) -> list[Binding]:
    """A route's bindings to exchanges that others declare."""
    queue = names.queue(name, QueueRole.PRIMARY)
    return [Binding(bind.exchange, queue, bind.key) for bind in dict.fromkeys(route.bind)]


def holding(names: Names, queue: Queue) -> Queue:
    """It stands in for a queue that is being replaced, and demotes nothing meanwhile."""
    return Queue(names.holding(queue.name), without_ttl(queue.arguments))


def without_ttl(arguments: Arguments) -> dict[str, str | int]:
    return {key: value for key, value in arguments.items() if key != TTL}


def _dead_letters_to(exchange: str, key: str | None = None) -> dict[str, str | int]:
    return {
        **DURABLE,
        "x-dead-letter-exchange": exchange,
        **({"x-dead-letter-routing-key": key} if key else {}),
        # Without both of these, the broker may lose a dead letter.
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }
