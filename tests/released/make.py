"""Makes the samples in this folder. They stand for what users have stored, so never remake them.

It ran in this folder with the Python and the `tests` package of commit 2dab5b4, with TWOPOOL_URL
naming an empty vhost and TWOPOOL_DEDUP_URL an empty Redis.
"""

import asyncio
import json
import os
import subprocess
import time
from pathlib import Path

import redis

from tests.support import Client, soon
from tests.support.commands import TWOPOOL
from twopool import App, Park
from twopool.clock import Clock

# Long ago, so that the waiting messages are due on any machine.
offset = time.time() - 1_700_000_000
App.clock = Clock(time.monotonic, lambda: time.time() - offset)
app = App()
failed = []


@app.handler("emails")
@app.handler("prices")
async def fail(message):
    failed.append(message)
    raise Park("no such user") if message.message_id == "parked" else OSError("down")


@app.handler("payments")
async def pay(message):
    pass


def twopool(*arguments):
    return subprocess.check_output([TWOPOOL, *arguments], text=True)


async def store_messages(client):
    headers = {"tenant": "acme", "n": 7}
    async with app.running():
        await app.publish("payments", {"cents": 5}, message_id="paid")
        for id in ("parked", "retry"):
            client.publish("amq.topic", "order.paid", {"to": id}, message_id=id, headers=headers)
        client.publish("amq.fanout", "", {"sku": 1}, message_id="reference")
        await soon(lambda: len(failed) == 3)
    async with app:
        await app.publish("emails", {"to": "scheduled"}, message_id="scheduled", delay=2)
        await app.publish("emails", {"to": "fresh"}, message_id="fresh", headers=headers)


def take_all(client, queues):
    return [
        {
            "queue": queue,
            "exchange": raw.exchange,
            "routing_key": raw.routing_key,
            "properties": raw.properties.hex(),
            "body": raw.body.decode(),
        }
        for queue in queues
        for raw in client.take(queue)
    ]


def record_trace(client):
    command = [TWOPOOL, "analyze", "prices", "--for", "3s", "--save", "trace.jsonl"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as analyze:
        time.sleep(2.5)
        client.publish_many("shop", "prices", [{"sku": n % 4} for n in range(20)])
    assert analyze.returncode == 0


def save(name, value):
    Path(name).write_text(json.dumps(value, indent=1) + "\n")


with Client(os.environ["TWOPOOL_URL"]) as client:
    definitions = json.loads(twopool("export"))
    topology = {kind: definitions[kind] for kind in ("exchanges", "queues", "bindings")}
    lines = (
        json.dumps({"kind": k} | item | {"vhost": "/"}) for k in topology for item in topology[k]
    )
    Path("topology.jsonl").write_text("\n".join(lines) + "\n")

    asyncio.run(store_messages(client))
    queues = [queue["name"] for queue in topology["queues"]]
    messages = take_all(client, [queue for queue in queues if not queue.endswith(".parked")])
    Path("export.jsonl").write_text(twopool("parked", "export", "emails"))
    save("messages.json", messages + take_all(client, ["shop.emails.parked"]))

    store = redis.from_url(os.environ["TWOPOOL_DEDUP_URL"])
    keys = {key: key.replace(client.vhost.encode(), b"VHOST") for key in store.scan_iter()}
    save("redis.json", {name.hex(): store.get(key).hex() for key, name in keys.items()})
    record_trace(client)
