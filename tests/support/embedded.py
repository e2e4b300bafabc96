"""A real worker inside an async test."""

import time

from tests.support.waiting import soon
from twopool import App, Config

QUICK = {"attempts": 3, "first": "125ms", "factor": 1, "jitter": 0}


def shop(lifespan=None, **routes):
    """An app in the namespace `shop`, on TWOPOOL_URL: `shop(emails={"retry": QUICK})`."""
    return App(Config(namespace="shop", routes=routes), lifespan=lifespan)


def running(app, **options):
    return app.running(**{"grace": 2, **options})


class Runs(list):
    """What a handler saw. Each message gains `at`, the Unix time at which its run began."""

    def __init__(self, app, route, error=None):
        @app.handler(route)
        async def record(message):
            message.at = time.time()
            self.append(message)
            if error is not None:
                raise error

    async def reach(self, count):
        await soon(lambda: len(self) >= count)
        return self


async def parked(client, route, count=1):
    """Take a route's parked messages, once there are that many."""
    await soon(lambda: client.count(f"shop.{route}.parked") >= count)
    return client.take(f"shop.{route}.parked")
