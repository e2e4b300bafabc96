"""Pausing and cancelling, in the harness."""

import uuid

import pytest

from tests.support.apps import one_route
from twopool import ConfigError
from twopool.testing import Harness


def ran(harness):
    return [message.data for run in harness.runs for message in run.messages]


def test_a_pause_outlives_the_worker_and_ends_by_itself():
    with Harness(one_route()) as harness:
        harness.pause("work", span="30m")
        harness.publish("work", 1)
        harness.start()
        harness.drain()
        harness.advance("29m")
        assert ran(harness) == []
        harness.advance("1m")
        assert ran(harness) == [1]


def test_resuming_one_pool_leaves_the_other_paused():
    with Harness(one_route()) as harness:
        harness.pause("work")
        harness.publish("work", "fresh")
        harness.publish("work", "later", delay=1)
        harness.resume("work", pool="primary")
        harness.start()
        harness.advance("1h")
        assert ran(harness) == ["fresh"]
        harness.resume("work")
        assert ran(harness) == ["fresh", "later"]


def test_a_cancel_stops_a_scheduled_message_and_a_retry_but_not_a_later_use_of_the_id():
    app = one_route(retry={"attempts": 3, "first": "1m"})
    with Harness(app) as harness:
        harness.fail("work")
        app.cancel_sync("work", harness.publish("work", "failed"))
        reminder = uuid.uuid4()
        harness.publish("work", "old", delay=60, message_id=reminder)
        harness.publish("work", "kept", delay=30)
        harness.cancel("work", reminder)
        harness.publish("work", "new", delay=120, message_id=reminder)
        assert [message.data for message in harness.waiting("work")] == ["kept", "new"]
        harness.start()
        harness.drain()
        assert (ran(harness), harness.parked("work")) == (["failed", "kept", "new"], [])


def test_a_cancelled_message_leaves_its_batch():
    async def handle(messages):
        pass

    with Harness(one_route(handle, batch=True)) as harness:
        sent = [harness.publish("work", number, delay=5) for number in range(3)]
        harness.cancel("work", sent[1])
        harness.drain()
        assert ran(harness) == [0, 2]


def test_cancelling_one_of_two_duplicates_loses_not_the_other():
    with Harness(one_route(kind="reference")) as harness:
        harness.pause("work")
        first, _ = (harness.publish("work", "same", delay=5) for _ in range(2))
        harness.cancel("work", first)
        harness.advance(6)
        harness.resume("work")
        harness.drain()
        assert ran(harness) == ["same"]


@pytest.mark.parametrize("message_id", ["", None, "x" * 256, {"id": 1}])
def test_a_cancel_needs_a_real_id(message_id):
    with Harness(one_route()) as harness, pytest.raises(ConfigError, match="message_id"):
        harness.cancel("work", message_id)


def test_a_paused_group_waits_alone():
    with Harness(one_route(group={})) as harness:
        harness.pause("work", group="c9")
        for group in ("c9", "c1"):
            harness.publish("work", group, group=group)
        harness.drain()
        assert ran(harness) == ["c1"]
        for change, pool in [(harness.pause, "primary"), (harness.resume, "secondary")]:
            with pytest.raises(ConfigError, match="primary pool alone"):
                change("work", group="c9", pool=pool)
        harness.resume("work", group="c9")
        harness.drain()
        assert ran(harness) == ["c1", "c9"]
