"""The dedup records that commit 2dab5b4 stored under default keys still match."""

import json

import redis

from tests.support import soon
from tests.support.commands import ROOT
from tests.support.embedded import Runs, running, shop

RECORDS = ROOT / "tests" / "released" / "default-keys.json"


async def test_a_body_and_a_producers_key_that_it_ran_do_not_run_again(
    client, redis_url, monkeypatch
):
    monkeypatch.setenv("TWOPOOL_DEDUP_URL", redis_url)
    with redis.from_url(redis_url) as store:
        for key, record in json.loads(RECORDS.read_text()).items():
            name = bytes.fromhex(key).replace(b"VHOST", client.vhost.encode())
            store.set(name, bytes.fromhex(record))
    app = shop(receipts={"dedup": {"window": "36500d"}, "primary": {"concurrency": 1}})
    runs = Runs(app, "receipts")
    async with running(app):
        await app.publish("receipts", {"order": 1})
        await app.publish("receipts", {"order": "another body"}, key="second")
        await app.publish("receipts", {"order": 3})
        await soon(lambda: runs)
    assert [each.data for each in runs] == [{"order": 3}]
    assert client.count("shop.receipts.primary") == 0
