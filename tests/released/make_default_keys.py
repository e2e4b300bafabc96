"""Makes `default-keys.json`, with the Python of commit 2dab5b4. Never remake it.

TWOPOOL_URL named an empty vhost, and TWOPOOL_DEDUP_URL an empty Redis.
"""

import asyncio
import json
import os
from pathlib import Path

import redis
from yarl import URL

from twopool import App, Config

ROUTES = {"receipts": {"dedup": {"window": "36500d"}}}

app, runs = App(Config(namespace="shop", routes=ROUTES)), asyncio.Queue()
app.handler("receipts")(runs.put)


async def run_each_once():
    async with app.running():
        await app.publish("receipts", {"order": 1})
        await app.publish("receipts", {"order": 2}, key="second")
        await runs.get()
        await runs.get()


asyncio.run(run_each_once())
store, vhost = redis.from_url(os.environ["TWOPOOL_DEDUP_URL"]), URL(os.environ["TWOPOOL_URL"]).name
names = {key: key.replace(vhost.encode(), b"VHOST") for key in store.scan_iter()}
records = {name.hex(): store.get(key).hex() for key, name in names.items()}
Path(__file__).with_name("default-keys.json").write_text(json.dumps(records, indent=1) + "\n")
