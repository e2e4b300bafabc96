"""Foreign producers' messages, through a real broker and a retry."""

import gzip
from decimal import Decimal

from pamqp.commands import Exchange
from pydantic import BaseModel

from tests.support import soon
from tests.support.embedded import QUICK, running, shop
from twopool import Message, Retry


class Payment(BaseModel):
    payer: str
    amount: Decimal


async def test_one_body_from_two_exchanges_runs_twice_and_reads_the_same_on_a_retry(client):
    sources = ["orders", "users"]
    for name in sources:
        client.call(Exchange.Declare(exchange=name, exchange_type="fanout", durable=True))
    binds = [{"exchange": name} for name in sources]
    app = shop(sync={"kind": "reference", "bind": binds, "retry": QUICK, "buffer": {"size": 2}})
    done = []

    @app.handler("sync")
    async def sync(message: Message[Payment]):
        if message.attempt == 1:
            raise Retry
        done.append((message.exchange, message.data.payer, str(message.data.amount)))

    body = gzip.compress('{"payer": "Zoë", "amount": 0.123456789012345678}'.encode("latin-1"))
    declared = {"content_type": "application/json; charset=iso-8859-1", "content_encoding": "gzip"}
    async with running(app):
        for name in sources:
            client.publish(name, "", body, **declared)
        await soon(lambda: len(done) == 2)

    assert sorted(done) == [(name, "Zoë", "0.123456789012345678") for name in sources]
