"""Taking over the traffic and the backlog of a queue that was there before twopool."""

import asyncio
import json
from functools import partial

from twopool.broker import admin
from twopool.broker.port import Binding, Queue
from twopool.celery_format.headers import note_task
from twopool.clock import Clock
from twopool.errors import ConfigError
from twopool.headers import Mark
from twopool.operate.live import LiveNamespace
from twopool.policy import moves
from twopool.reading.scan import Copy
from twopool.topology import plan
from twopool.wire.frames import Delivery


async def check_adoption(live: LiveNamespace, queue: str, route: str) -> None:
    """Refuse unless the route would get every message that the queue gets."""
    own = [item.name for item in plan.everything(live.config) if isinstance(item, Queue)]
    if queue in own or queue in map(live.names.holding, own):
        raise ConfigError(f"queue {queue} is twopool's own")
    record = await asyncio.to_thread(live.management.queue, queue)
    if record is None:
        raise ConfigError(f"there is no queue {queue!r} to adopt")
    if record["type"] not in ("classic", "quorum"):
        raise ConfigError(f"queue {queue} is a {record['type']}; only a queue can be adopted")
    _check_bindings(live, route, await live.bindings(queue))
    await live.refuse_if_consumed(queue)


async def adopt(live: LiveNamespace, queue: str, route: str) -> int:
    """The route must be declared. The queue is left in place, unbound and drained."""
    bindings = await live.bindings(queue)
    _check_bindings(live, route, bindings)
    for binding in bindings:
        live.progress.step(f"unbinding {queue} from {binding.exchange}")
        await admin.unbind(live.session, binding)
    copy = partial(_copy, live, route)
    # The second pass takes what was still on its way in during the first.
    return sum([await live.replace(queue, copy) for _ in range(2)])


def _copy(live: LiveNamespace, route: str, delivery: Delivery) -> Copy:
    """For the secondary pool. One that is not due yet, such as a Celery task, waits until it is."""
    envelope = live.open(delivery, route)
    note_task(envelope)
    move = moves.schedule(envelope.headers, Clock().unix_ms())
    exchange, key, marks = live.names.target(route, move.role, move.delay_ms, Mark.LAST)
    return Copy(exchange, key, *envelope.seal(move.headers, marks))


def _check_bindings(live: LiveNamespace, route: str, bindings: list[Binding]) -> None:
    for binding in bindings:
        if binding.arguments:
            raise ConfigError(
                f"queue {binding.queue} is bound to {binding.exchange} with arguments, "
                "which a route's bind cannot express"
            )
    listed = [(bind.exchange, bind.key) for bind in live.config.route(route).bind]
    own = (live.names.exchange, route)
    lacking = [pair for b in bindings if (pair := (b.exchange, b.key)) not in (own, *listed)]
    if lacking:
        tables = (f"{{ exchange = {_toml(e)}, key = {_toml(k)} }}" for e, k in listed + lacking)
        raise ConfigError(
            f"route {route} would miss some of the queue's messages; "
            f"under [routes.{route}], write: bind = [{', '.join(tables)}]"
        )


def _toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
