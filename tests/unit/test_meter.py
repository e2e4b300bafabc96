import itertools
import random

import pytest

from twopool.clock import Clock
from twopool.headers import Headers, QueueRole
from twopool.observe import meter as meter_module
from twopool.observe.address import Address
from twopool.observe.meter import Meter
from twopool.observe.sampling import MOST_WATCHED
from twopool.pipeline.job import Job, Run
from twopool.policy.dedup import Claim
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.setattr(meter_module, "random", random.Random(1).random)


def new_meter(batch=False):
    return Meter("work", QueueRole.PRIMARY, batch, Clock(lambda: 10, lambda: 1000))


def job(body, arrived=0, **headers):
    properties = Properties({}, Headers(**headers).entries()).encode() if headers else b"\0\0"
    return Job(Delivery(1, False, b"\0\0", properties, body), None, QueueRole.PRIMARY, arrived)


def ran(meter, jobs, began, ended):
    run = Run(jobs)
    run.began, run.ended = began, ended
    meter.ran([run])


def steady(rate):
    return lambda n: n / rate


def bursty(n):
    """A tenth of a second of work in every three."""
    return n // 5000 * 3 + n % 5000 / 50_000


# For the nth run: its key, given a source of chance, and when it begins.
STREAMS = {
    "one hot key": (lambda n, r: 0, steady(5000)),
    "no repeats": (lambda n, r: n, steady(5000)),
    "one hot key among unique ones": (lambda n, r: -1 if r.random() < 0.3 else n, steady(5000)),
    "each key twice": (lambda n, r: n // 2, steady(5000)),
    "many keys": (lambda n, r: r.randrange(10_000), steady(5000)),
    "a long tail": (lambda n, r: int(r.paretovariate(0.15)), steady(5000)),
    "repeats too far apart": (lambda n, r: n % 7000, steady(5000)),
    "bursts": (lambda n, r: r.randrange(3000), bursty),
}


def replay(stream, count):
    """The meter, and the true shares of repeated runs and of their seconds."""
    (key_of, time_of), chance = stream, random.Random(2)
    meter, last_ended, runs, seconds = new_meter(), {}, 0, 0
    for n in range(count):
        key, began = key_of(n, chance), time_of(n)
        took = 1e-5 if key % 2 else 2e-6
        if began - last_ended.get(key, -9) <= 1:
            runs, seconds = runs + 1, seconds + took
        last_ended[key] = began + took
        ran(meter, [job(b"%d" % key, began)], began, began + took)
    return meter, runs / count, seconds / meter.durations.read()[-1]


@pytest.mark.parametrize("name", STREAMS)
def test_repeated_work_is_estimated_closely_in_bounded_memory(name):
    meter, runs, seconds = replay(STREAMS[name], 100_000)
    assert meter.repeats.runs / meter.runs == pytest.approx(runs, abs=0.03)
    assert meter.repeats.seconds / meter.durations.read()[-1] == pytest.approx(seconds, abs=0.03)
    assert sum(meter.waits.read()[:-1]) == pytest.approx(meter.runs, rel=0.08)
    assert len(meter.repeats.watched) <= MOST_WATCHED


def test_at_a_modest_rate_the_count_is_exact():
    meter, runs, _ = replay((lambda n, r: r.randrange(500), steady(400)), 4000)
    assert meter.repeats.runs == round(runs * 4000) > 0


def test_a_slow_run_that_follows_its_like_at_once_is_a_repeat():
    meter = new_meter()
    for began, ended in itertools.pairwise([0, 5, 10]):
        ran(meter, [job(b"same")], began, ended)
    assert (meter.repeats.runs, meter.repeats.seconds) == (1, 5)


def test_the_routes_key_and_then_the_producers_beat_the_body():
    meter = new_meter(batch=True)
    jobs = [job(b"a"), job(b"b"), job(b"c", key="k"), job(b"d", key="k")]
    for each in jobs[:2]:
        each.claim = Claim(b"sku", 0)
    for each in jobs[2:]:
        each.open()
    ran(meter, jobs, 0, 8)
    assert (meter.runs, meter.repeats.runs, meter.repeats.seconds) == (4, 2, 4)


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({}, 1),
        ({"sent": 990_000}, 9),
        ({"sent": 100_000, "due": 995_000}, 4),
        ({"sent": 2_000_000}, 1),
    ],
    ids=["from arrival", "from sending", "from the due time", "a producer's clock is ahead"],
)
def test_the_wait_is_counted(headers, wait):
    meter = new_meter()
    ran(meter, [job(b"", arrived=8, **headers)], 9, 10)
    assert meter.waits.read()[-1] == pytest.approx(wait)


@pytest.mark.parametrize(
    ("written", "host"),
    [(91, "127.0.0.1"), (":91", "127.0.0.1"), ("localhost:91", "localhost"), ("[::1]:91", "::1")],
)
def test_an_address_is_loopback_unless_it_names_a_host(written, host):
    assert Address.parse(written) == (host, 91)


def test_a_wait_in_an_overflow_queue_is_counted_apart():
    meter, noisy = new_meter(), job(b"noisy")
    noisy.overflow = 0
    ran(meter, [noisy], 8, 8)
    ran(meter, [job(b"quiet", arrived=8)], 9, 9)
    assert (meter.waits.sum, meter.overflow_waits.sum) == (1, 8)
