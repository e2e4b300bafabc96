"""One contract for both stores, and what happens when a real Redis lets the worker down."""

import asyncio
import os
import signal
import struct
import time
from contextlib import closing, suppress

import pytest
from redis import Redis

from tests.support import soon
from tests.support.redis_server import RedisServer
from twopool.clock import Clock
from twopool.errors import ConfigError
from twopool.fleet.failsafe import FailSafe, open_store
from twopool.fleet.memory import MemoryStore
from twopool.fleet.redis import RedisStore
from twopool.fleet.store import StoreDown
from twopool.policy.dedup import POLL, Claim, Covered, Rules, Stamp, Ticket, Wait, micros

HOUR = micros(3600)
PLAIN = Rules(payload=False, pool=0, window=0, lease=HOUR)
WINDOW = PLAIN._replace(window=HOUR)
PAYLOAD = WINDOW._replace(payload=True)


def arrival(key=b"k", **more):
    time.sleep(0.001)  # stores count in microseconds, and a tie runs
    return Claim(key, micros(time.monotonic()), **more)


def long_ago(key=b"k", **more):
    """The trip to a store makes a stamp later, so a test of coverage leaves a margin."""
    return Claim(key, micros(time.monotonic() - 5), **more)


async def begin(store, claim, rules=PLAIN):
    (verdict,) = await store.begin([claim], rules)
    return verdict


async def finish(store, ticket, succeeded=True, rules=PLAIN, key=b"k"):
    assert isinstance(ticket, Ticket)
    (ending,) = await store.finish([(key, ticket, succeeded)], rules)
    return ending


async def run(store, succeeded=True, rules=PLAIN, key=b"k"):
    return await finish(store, await begin(store, arrival(key), rules), succeeded, rules, key)


@pytest.fixture(params=["memory", "redis"])
async def store(request):
    if request.param == "memory":
        store = MemoryStore(Clock())
    else:
        store = RedisStore(request.getfixturevalue("redis_url"), Clock())
    await store.connect()
    yield store
    await store.close()


async def test_a_success_covers_the_copies_from_before_it_began_and_no_others(store):
    before = long_ago()
    ticket = await begin(store, arrival())
    during = arrival()
    assert (await finish(store, ticket)).overtaken is False
    verdicts = await store.begin([before, during, long_ago(b"other")], PLAIN)
    assert list(map(type, verdicts)) == [Covered, Ticket, Ticket]


async def test_a_failure_covers_nothing_and_a_later_success_retires_its_retry(store):
    failed = await run(store, succeeded=False)
    assert isinstance(await begin(store, long_ago()), Ticket)
    await run(store)
    secondary = PLAIN._replace(pool=1)
    assert await begin(store, arrival(stamp=failed.stamp), secondary) == Covered()
    foreign = Stamp("elsewhere", failed.stamp.at)
    assert isinstance(await begin(store, arrival(stamp=foreign), secondary), Ticket)


async def test_a_run_is_overtaken_by_one_that_begins_before_it_ends(store):
    first, second = await store.begin([arrival(), arrival()], PLAIN)
    assert (await finish(store, second)).overtaken is False
    assert (await finish(store, first)).overtaken is True


async def test_a_rerun_waits_for_other_runs_until_their_lease_ends(store):
    ticket = await begin(store, arrival())
    assert await begin(store, arrival(patient=True)) == Wait(POLL)
    await finish(store, ticket)
    assert isinstance(await begin(store, arrival(patient=True), PLAIN._replace(lease=1)), Ticket)
    assert isinstance(await begin(store, arrival(patient=True)), Ticket)


async def test_a_window_is_per_pool_and_holds_all_but_hurried_copies(store):
    await run(store, rules=WINDOW)
    assert HOUR * 0.9 < (await begin(store, arrival(), WINDOW)).span < HOUR
    assert isinstance(await begin(store, arrival(), WINDOW._replace(pool=1)), Ticket)
    assert isinstance(await begin(store, arrival(hurried=True), WINDOW), Ticket)


@pytest.mark.parametrize("rules", [WINDOW, PAYLOAD], ids=["reference", "payload"])
async def test_a_window_ends(store, rules):
    short = rules._replace(window=micros(0.02))
    await run(store, rules=short)
    await asyncio.sleep(0.03)
    assert isinstance(await begin(store, arrival(), short), Ticket)


async def test_a_copy_behind_a_run_can_be_covered_but_never_starts_one(store):
    await run(store)
    claims = [long_ago(behind=True), arrival(behind=True, hurried=True)]
    assert await store.begin(claims, PLAIN) == [Covered(), Wait(0)]


async def test_a_payload_waits_for_its_running_copy_and_is_dropped_only_by_a_success(store):
    ticket = await begin(store, arrival(), PAYLOAD)
    assert await begin(store, arrival(), PAYLOAD) == Wait(POLL)
    hurried = await begin(store, arrival(hurried=True), PAYLOAD)
    await finish(store, ticket, succeeded=False, rules=PAYLOAD)
    assert await begin(store, arrival(), PAYLOAD) == Wait(POLL)
    await finish(store, hurried, succeeded=False, rules=PAYLOAD)
    await run(store, rules=PAYLOAD)
    assert await begin(store, arrival(), PAYLOAD) == Covered()


async def test_a_ticket_that_the_store_does_not_know_covers_nothing(store):
    assert (await finish(store, Ticket(1, 2**52))).overtaken is None
    assert isinstance(await begin(store, long_ago()), Ticket)


async def test_callers_at_once_each_get_their_own_answers(store):
    await run(store)
    keys = [b"k" if n % 3 else b"%d" % n for n in range(300)]
    verdicts = await asyncio.gather(*(begin(store, long_ago(key)) for key in keys))
    assert [verdict == Covered() for verdict in verdicts] == [key == b"k" for key in keys]
    assert await store.begin([], PLAIN) == await store.finish([], PLAIN) == []


async def test_new_keys_that_began_together_each_go_their_own_way(store):
    keys = [b"%d" % n for n in range(5000)]  # more than the script reads at once
    arrived = arrival().arrived
    tickets = await store.begin([Claim(key, arrived) for key in (*keys, keys[-1])], PLAIN)
    assert [ticket.number for ticket in tickets] == [1] * 5000 + [2]
    await begin(store, arrival(keys[3]))
    runs = [(key, ticket, key != keys[1]) for key, ticket in zip(keys, tickets, strict=False)]
    endings = await store.finish(runs[:2] + runs[3:], PLAIN)
    assert [n for n, ending in enumerate(endings) if ending.overtaken is not False] == [2, 4998]
    earlier = arrived - micros(30)
    verdicts = await store.begin([Claim(key, earlier, patient=True) for key in keys], PLAIN)
    assert list(map(type, verdicts)) == [Covered, Ticket, Wait] + [Covered] * 4997


async def test_memory_forgets_the_key_that_was_used_least_recently():
    store = MemoryStore(Clock(), kept=2)
    for key in (b"a", b"b", b"c", b"a", b"d"):
        await run(store, key=key)
    verdicts = await store.begin([long_ago(b"a"), long_ago(b"b")], PLAIN)
    assert list(map(type, verdicts)) == [Covered, Ticket]


async def test_memory_does_not_forget_a_run_that_is_going_on():
    store = MemoryStore(Clock(), kept=2)
    ticket, untouched = await store.begin([arrival(), arrival(b"untouched")], PLAIN)
    assert await begin(store, arrival(behind=True)) == Wait(0)
    for n in range(10):
        await run(store, key=b"%d" % n)
    assert (await finish(store, ticket)).overtaken is False
    assert (await finish(store, untouched, key=b"untouched")).overtaken is False


@pytest.fixture
def admin(redis_url):
    with Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
async def shared(redis_url):
    store = open_store(redis_url, Clock())
    await store.connect()
    yield store
    await store.close()


async def test_workers_share_records_and_stamps_whatever_their_own_clocks_say(shared, redis_url):
    other = RedisStore(redis_url, Clock(lambda: time.monotonic() + 1e6, lambda: 0))
    await other.connect()
    failed = await run(shared, succeeded=False)
    await run(shared)
    now = micros(time.monotonic() + 1e6)
    claims = [Claim(b"k", now, failed.stamp), Claim(b"k", now - HOUR), Claim(b"k", now)]
    assert list(map(type, await other.begin(claims, PLAIN))) == [Covered, Covered, Ticket]
    await other.close()


async def test_a_record_is_six_doubles_and_expires(shared, admin):
    ticket = await begin(shared, arrival(), WINDOW)
    await finish(shared, ticket, rules=WINDOW)
    at = ticket.began
    assert struct.unpack(">6d", admin.get("k")) == (1, at, 0, at, at + HOUR, 0)
    assert 2.9 * 3600 < admin.ttl("k") <= 3 * 3600
    await run(shared, rules=PAYLOAD, key=b"payload")
    assert 1.9 * 3600 < admin.ttl("payload") <= 2 * 3600


async def test_a_flush_forgets_successes_runs_and_stamps(shared, admin):
    stamp = (await run(shared)).stamp
    ticket = await begin(shared, arrival())
    admin.flushall()
    admin.script_flush()
    assert (await finish(shared, ticket)).overtaken is None
    await run(shared)
    assert isinstance(await begin(shared, arrival(stamp=stamp)), Ticket)


async def test_a_stamp_is_not_trusted_by_a_server_that_took_over_the_address(shared, admin):
    stamp = (await run(shared, succeeded=False)).stamp
    await run(shared)
    admin.set("twopool:clock", 7)
    assert isinstance(await begin(shared, arrival(stamp=stamp)), Ticket)


async def test_a_record_from_the_future_is_ignored(shared, admin):
    admin.set("k", struct.pack(">6d", 1, *[2**52] * 5))
    assert isinstance(await begin(shared, arrival(), WINDOW), Ticket)


@pytest.mark.parametrize("fault", ["down", "full", "hanging"])
async def test_memory_stands_in_until_redis_is_back(shared, redis_server, admin, fault, caplog):
    harm, mend = {
        "down": (redis_server.kill, redis_server.start),
        "full": [lambda n=n: admin.config_set("maxmemory", n) for n in (1, 0)],
        "hanging": [
            lambda n=n: os.kill(redis_server.pid, n) for n in (signal.SIGSTOP, signal.SIGCONT)
        ],
    }[fault]
    ticket = await begin(shared, arrival())
    harm()
    try:
        verdict, ending = await asyncio.gather(begin(shared, long_ago()), finish(shared, ticket))
        assert ending.overtaken is None
        await finish(shared, verdict)
        assert await begin(shared, long_ago()) == Covered()
    finally:
        mend()
    await soon(lambda: shared.clock.startswith("redis"))
    assert (await run(shared)).overtaken is False
    assert caplog.text.count("the dedup store is down") == 1


async def test_a_ticket_that_comes_after_the_store_was_given_up_is_not_used():
    class Faltering(MemoryStore):
        async def begin(self, claims, rules):
            if claims[0].key == b"lost":
                raise StoreDown("reset")
            await asyncio.sleep(0)
            return [Ticket(1, 2**52)]

    store = FailSafe(Faltering(Clock()), Clock())
    ticket, _ = await asyncio.gather(begin(store, arrival()), begin(store, arrival(b"lost")))
    assert (await finish(store, ticket)).overtaken is False
    await store.close()


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:6379",
        "amqp://:secret@127.0.0.1",
        "redis://:secret/x@127.0.0.1",
        "redis://127.0.0.1:12#secret@127.0.0.1",
        "redis://:secret@127.0.0.1?no_such_option=1",
    ],
)
def test_a_bad_url_is_refused_without_showing_it(url):
    with pytest.raises(ConfigError, match="TWOPOOL_DEDUP_URL") as caught:
        open_store(url, Clock())
    assert "secret" not in str(caught.value)


async def test_a_server_whose_clock_is_set_back_drops_no_waiting_duplicate(redis_url):
    """To a worker, that is the same as its own clock leaping ahead."""
    leap = 0
    store = RedisStore(redis_url, Clock(lambda: time.monotonic() + leap))
    await store.connect()
    await run(store)
    waiting, leap = arrival(), 60
    assert isinstance(await begin(store, waiting), Ticket)
    await store.close()


async def test_after_a_failover_behind_one_address_it_turns_to_the_new_primary(
    redis_server, admin, free_port, tmp_path
):
    promoted = RedisServer(free_port, tmp_path)
    promoted.start()
    target = redis_server.port

    async def carry(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def balance(reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(carry(reader, to_server), carry(from_server, writer))

    balancer = await asyncio.start_server(balance, "127.0.0.1", 0)
    store = open_store(f"redis://127.0.0.1:{balancer.sockets[0].getsockname()[1]}", Clock())
    try:
        await store.connect()
        target = free_port
        admin.replicaof("127.0.0.1", free_port)
        await run(store)
        assert not store.is_shared
        await soon(lambda: store.is_shared)
        assert (await run(store)).overtaken is False
    finally:
        await store.close()
        balancer.close()
        promoted.kill()
