from twopool.config import BufferSettings, Route
from twopool.policy.buffer import FLOOD, Buffer, Trigger, batches, buffer_for


def test_size_counts_items_and_not_the_copies_that_fold():
    buffer = Buffer(BufferSettings(size=2))
    assert buffer.add("a", 1, now=0) is None
    assert not any(buffer.fold(0, now=0) for _ in range(10))
    assert buffer.add("b", 1, now=0) is Trigger.SIZE
    assert buffer.flush() == ["a", "b"]
    assert buffer.add("c", 1, now=0) is None


def test_bytes_follow_the_survivors_and_restart_with_each_flush():
    buffer = Buffer(BufferSettings(max_bytes=100))
    assert buffer.add("a", 60, now=0) is None
    assert buffer.fold(40, now=0) is Trigger.BYTES
    buffer.flush()
    assert buffer.add("b", 60, now=0) is None
    assert buffer.add("c", 40, now=0) is Trigger.BYTES


def test_it_is_due_by_its_first_item_or_by_its_last_whichever_is_sooner():
    buffer = Buffer(BufferSettings(max_wait=3, idle=1))
    buffer.add("a", 1, now=10)
    assert buffer.due() == (11, Trigger.IDLE)
    buffer.fold(0, now=10.5)
    assert buffer.due() == (11.5, Trigger.IDLE)
    buffer.add("b", 1, now=12.5)
    assert buffer.due() == (13, Trigger.MAX_WAIT)
    buffer.flush()
    buffer.add("c", 1, now=20)
    assert buffer.due() == (21, Trigger.IDLE)


def flooded(route):
    buffer = Buffer(buffer_for(route, secondary=True, batch=False))
    buffer.add("a", 1, now=0)
    for _ in range(FLOOD):
        buffer.fold(0, now=0.9)
    return buffer


def test_a_flood_stretches_the_secondary_pools_own_buffer_until_it_is_flushed():
    buffer = flooded(Route(kind="reference"))
    assert buffer.due() == (1.4, Trigger.IDLE)
    buffer.fold(0, now=9.9)
    assert buffer.due() == (10, Trigger.MAX_WAIT)
    buffer.flush()
    buffer.add("b", 1, now=20)
    assert buffer.due() == (20.05, Trigger.IDLE)


def test_a_buffer_that_the_route_sets_never_stretches():
    route = Route(kind="reference", buffer={"max_wait": 1})
    assert flooded(route).due() == (1, Trigger.MAX_WAIT)


def test_fresh_messages_and_payloads_are_buffered_only_for_a_batch_handler():
    for route, secondary in [(Route(kind="reference"), False), (Route(), True)]:
        assert buffer_for(route, secondary=secondary, batch=False) is None
        assert buffer_for(route, secondary=secondary, batch=True).size == 100


def test_items_keep_to_their_limit_and_apart_from_the_others():
    limits = {"a": None, "b": 2, "c": 1, "d": 2, "e": 0, "f": 2, "g": 1}
    assert list(map("".join, batches(limits, limits.get))) == ["ae", "bd", "f", "c", "g"]
