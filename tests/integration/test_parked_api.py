"""The parked messages, as a console asks for them."""

import asyncio
from contextlib import nullcontext

import pytest

from tests.integration.test_parked import PARKED, SECONDARY, _declared, numbers, park  # noqa: F401
from twopool.config import load_config, load_settings
from twopool.operate.live import open_namespace
from twopool.operate.messages import snapshot as snapshots
from twopool.operate.messages.selection import Selection
from twopool.operate.parked.queue import Parked


class Progress:
    def __init__(self):
        self.counts = []

    def step(self, text):
        pass

    def bar(self, text, total):
        self.counts = [total]
        return nullcontext(self.counts.append)


@pytest.fixture
async def live(url):
    async with open_namespace(load_settings(), load_config(), Progress()) as opened:
        yield opened


async def test_a_snapshot_is_paged_and_searched_without_the_broker(park, live, client):  # noqa: F811
    park(range(100, 220), group="acme", age=5000)
    park([{"name": "Zoë"}], group="zeta", error="No Such User")
    with await Parked(live, Selection()).snapshot() as snapshot:
        client.take(PARKED)
        summary = snapshot.summary(Selection(), ["group"])
        assert [(row.values, row.count) for row in summary.rows] == [
            ({"group": "acme"}, 120),
            ({"group": "zeta"}, 1),
        ]
        page = snapshot.page(summary.counted(summary.rows[0]), start=100, size=50)
        assert (page.total, [int(m.body) for m in page.messages]) == (120, list(range(200, 220)))
        for text in ("zoë", "no such user"):
            [found] = snapshot.page(Selection(search=text)).messages
            assert found.about()["group"] == "zeta"


async def test_a_snapshot_says_what_it_left_out(park, live, monkeypatch):  # noqa: F811
    monkeypatch.setattr(snapshots, "MOST_MESSAGES", 3)
    park(range(5))
    with await Parked(live, Selection()).snapshot() as snapshot:
        assert (len(list(snapshot)), snapshot.left_out) == (3, 2)


async def test_an_action_touches_one_message_or_what_was_counted(park, live, client):  # noqa: F811
    park([1, 2, 3], error="down", age=1000, message_id="shared")
    park([4], error="down again", age=1000)
    with await Parked(live, Selection()).snapshot() as snapshot:
        ref = next(message.ref for message in snapshot if message.body == b"2")
    assert (await Parked(live, Selection(refs=frozenset([ref]))).replay()).replayed == 1
    assert numbers(client, SECONDARY) == [2]

    summary = await Parked(live, Selection("orders")).summary()
    park([5], error="down")
    assert await Parked(live, summary.counted(summary.rows[0])).purge() == 2
    assert live.progress.counts[0] == sum(live.progress.counts[1:]) == 4
    assert numbers(client, PARKED) == [4, 5]


async def test_looks_that_begin_together_each_see_everything(park, live):  # noqa: F811
    park(range(500))
    summaries = await asyncio.gather(*(Parked(live, Selection()).summary() for _ in range(4)))
    assert [summary.total for summary in summaries] == [500] * 4
