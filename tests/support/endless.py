"""A real worker whose primary queue is a stand-in that is as fast as it: `python -m ... COUNT`.

Every message has a key of its own. It prints the worker's peak memory and what it cost.
"""

import asyncio
import json
import sys
import time

import psutil
import uvloop

from tests.support.embedded import running, shop
from twopool.broker.session import RabbitSession
from twopool.wire.frames import Delivery
from twopool.wire.tables import short_string

ADDRESS = short_string(b"shop") + short_string(b"prices")


class StandIn:
    waited = weight = 0

    def __init__(self, count):
        self.loop = asyncio.get_running_loop()
        self.ended = self.loop.create_future()
        self.count, self.sent, self.acked, self.prefetch = count, 0, 0, 0

    @property
    def held(self):
        return self.sent - self.acked

    async def subscribe(self, receiver):
        self.receiver = receiver
        self.began = time.monotonic(), time.process_time()
        self.deliver()
        return self

    async def set_prefetch(self, count):
        self.prefetch = count

    def deliver(self):
        if tags := range(self.sent, min(self.acked + self.prefetch, self.count)):
            self.sent += len(tags)
            self.receiver([Delivery(n, False, ADDRESS, b"\0\0", b"%d" % n) for n in tags])
        self.loop.call_later(0.002, self.deliver)

    def ack(self, *tags):
        self.acked += len(tags)

    async def close(self):
        self.prefetch = 0


async def main(count):
    app = shop(prices={"dedup": {"window": "1h"}})
    queue, peak = StandIn(count), 0

    @app.handler("prices")
    async def do_nothing(message):
        pass

    def subscribe(session, name, receiver, real=RabbitSession.subscribe, **options):
        if name == "shop.prices.primary":
            return queue.subscribe(receiver)
        return real(session, name, receiver, **options)

    RabbitSession.subscribe = subscribe
    async with running(app) as worker:
        while queue.acked < count:
            await asyncio.sleep(0.1)
            assert not worker.unready()
            peak = max(peak, psutil.Process().memory_info().rss)
        seconds, cpu = time.monotonic() - queue.began[0], time.process_time() - queue.began[1]
    ran = worker.pools[0].meter.outcomes["succeeded"]
    print(json.dumps({"ran": ran, "peak_bytes": peak, "seconds": seconds, "cpu_seconds": cpu}))


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
