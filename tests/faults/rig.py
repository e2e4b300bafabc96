"""Real workers on a real broker, with a ledger of all that is sent to them."""

import asyncio
import itertools
import textwrap
import time
from pathlib import Path

from tests.faults.ledger import Sent
from tests.support import Client, eventually
from tests.support.commands import ROOT
from tests.support.waiting import PATIENCE
from twopool.broker.port import Queue
from twopool.broker.session import RabbitSession
from twopool.config import load_config, parse_urls
from twopool.topology import plan

NAMESPACE = "lab"
HEAD = f"""
namespace = "{NAMESPACE}"
[defaults]
retry = {{ attempts = 3, first = "125ms", factor = 1, jitter = 0 }}
"""


def queue(role, route="work"):
    return f"{NAMESPACE}.{route}.{role}"


def level(number):
    """The ladder queue that holds a message for 125 ms, doubled `number` times."""
    return f"{NAMESPACE}.delay.{number:02}"


def open_gate(name):
    Path(name).touch()


class Rig:
    def __init__(self, url, spawn, ledger):
        self.url = url
        self.ledger = ledger
        self.client = Client(url)
        self._spawn = spawn
        self._ids = itertools.count(1)

    def close(self):
        self.client.close()

    def reconnect(self, url=None):
        self.client.close()
        self.client = Client(url or self.url)

    def configure(self, routes="[routes.work]"):
        Path("twopool.toml").write_text(HEAD + textwrap.dedent(routes))
        self._plan = plan.everything(load_config(Path("twopool.toml")))
        self._queues = [item.name for item in self._plan if isinstance(item, Queue)]
        self.declare()

    def declare(self):
        async def declare_all():
            async with RabbitSession(parse_urls(self.url), "rig") as session:
                for item in self._plan:
                    await session.declare(item)

        asyncio.run(declare_all())

    def start(self, *options, url=None, app="tests.faults.subject:app"):
        env = {"PYTHONPATH": str(ROOT), "TWOPOOL_URL": url or self.url}
        return self._spawn("run", app, *options, env=env)

    def worker(self, *options, **keywords):
        """The only worker, once it reads every route's pools."""
        pools = [name for name in self._queues if name.endswith(("primary", "secondary"))]
        eventually(lambda: not any(map(self.client.consumers, pools)))
        worker = self.start(*options, **keywords)
        eventually(lambda: not worker.alive or all(map(self.client.consumers, pools)))
        assert worker.alive
        return worker

    def send(self, route="work", properties=None, **orders):
        """Send one message with these orders for the subject, and return its id."""
        return self.send_all([orders], route, properties)[0]

    def send_all(self, orders, route="work", properties=None, exchange=NAMESPACE):
        bodies = [{"id": next(self._ids), **each} for each in orders]
        at = time.time()
        self.client.publish_many(exchange, route, bodies, **(properties or {}))
        self.ledger.sent |= {
            body["id"]: Sent(body.get("key"), at, body.get("order")) for body in bodies
        }
        return [body["id"] for body in bodies]

    def prove_working(self, route="work"):
        """A new message is handled. Returns its run."""
        id = self.send(route)
        eventually(lambda: self.ledger.handled([id]))
        return self.ledger.runs(id)[0]

    def idle_process(self, route="work"):
        """The id of a handler process that is known to have reported its last run.

        The journal has a success before the worker does, so a kill after `prove_working` may hit
        that run. A parked message has passed through the worker.
        """
        id = self.send(route, do="park")
        eventually(lambda: id not in self.gap())
        del self.ledger.sent[id], self.ledger.parked[id]
        return self.ledger.runs(id)[-1].pid

    def gap(self):
        """The confirmed messages that are neither handled nor parked yet."""
        for name in self._queues:
            if name.endswith("parked"):
                self.ledger.found(self.client.take(name), parked=True)
        return self.ledger.gap()

    def settle(self, timeout=PATIENCE, leave=0):
        """Wait until every confirmed message is handled or parked, or all but so many."""
        self._close_gap(self.gap, timeout, leave)

    def audit(self, timeout=PATIENCE):
        """With no worker running: every confirmed message is handled, parked or in a queue."""

        def gap():
            for name in self._queues:
                if not name.endswith("parked"):
                    self.ledger.found(self.client.take(name), parked=False)
            return self.gap()

        self._close_gap(gap, timeout)

    def _close_gap(self, gap, timeout, leave=0):
        deadline = time.monotonic() + timeout
        while len(lost := gap()) > leave:
            assert time.monotonic() < deadline, (
                f"{len(lost)} unaccounted for: {lost[:20]}; the first ran as"
                f" {self.ledger.runs(lost[0])}"
            )
            time.sleep(0.05)
