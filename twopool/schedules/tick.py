"""The message of one tick."""

from datetime import UTC, datetime

from twopool.bodies.encode import serialize
from twopool.config import Config, Kind
from twopool.envelope import Envelope
from twopool.headers import Headers, QueueRole
from twopool.topology.names import Names
from twopool.wire.properties import Properties


def tick_id(name: str, tick: int) -> str:
    """Every worker gives a tick the same id, such as `nightly@2030-01-31T02:00:00Z`."""
    moment = datetime.fromtimestamp(tick // 1000, UTC)
    return f"{name}@{moment:%Y-%m-%dT%H:%M:%S}{f'.{tick % 1000:03}' if tick % 1000 else ''}Z"


def tick_message(config: Config, name: str, tick: int) -> tuple[str, str, bytes, bytes]:
    """Exchange, routing key, properties and body."""
    names, schedule, message_id = (
        Names(config.namespace),
        config.schedules[name],
        tick_id(name, tick),
    )
    route = config.routes[schedule.route]
    headers = Headers(sent=tick, due=tick, exchange=names.exchange, routing_key=schedule.route)
    if route.kind is Kind.PAYLOAD and route.dedup and not route.dedup.key:
        headers = headers.replace(key=message_id)  # by its body, each would be a duplicate
    body, content_type = serialize(schedule.body)
    properties = Properties({"content_type": content_type, "message_id": message_id.encode()})
    exchange, key, _ = names.target(schedule.route, QueueRole.SECONDARY)
    return exchange, key, *Envelope(properties, body, headers).seal(headers)
