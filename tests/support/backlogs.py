"""Filling queues before a worker starts, and counting what workers make of them."""

import asyncio
import os
from collections import Counter

from tests.support.waiting import soon
from twopool.topology.declare import ensure_route, ensure_shared
from twopool.topology.names import Names


def sized(quick, full):
    """TWOPOOL_TEST_FULL=1 gives the sizes that the documentation quotes."""
    return full if os.environ.get("TWOPOOL_TEST_FULL") else quick


async def declare(app):
    session, names = app.broker.session("test"), Names(app.config.namespace)
    await ensure_shared(session, names)
    for name, route in app.config.routes.items():
        await ensure_route(session, names, name, route)
    await session.close()


async def fill(client, route, bodies, pool="primary", **properties):
    """As a foreign producer, and off the event loop."""
    key, bodies = route if pool == "primary" else f"{route}.{pool}", list(bodies)
    for at in range(0, len(bodies), 2000):
        part = bodies[at : at + 2000]
        await asyncio.to_thread(client.publish_many, "shop", key, part, **properties)


def outcomes(*workers):
    return sum((pool.meter.outcomes for worker in workers for pool in worker.pools), Counter())


async def finished(count, *workers):
    """Wait until that many messages need no more runs, and return the outcomes."""

    def so_far():
        return sum(outcomes(*workers)[name] for name in ("succeeded", "folded", "parked"))

    await soon(lambda: so_far() >= count)
    assert so_far() == count
    return outcomes(*workers)
