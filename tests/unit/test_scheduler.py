"""The scheduler by itself: jobs and times go in, and runs come out."""

import math
import tracemalloc
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from twopool.config import BufferSettings, Route
from twopool.headers import QueueRole
from twopool.pipeline.job import Job
from twopool.pipeline.schedule import Scheduler
from twopool.pipeline.schedule.fair import FairQueue
from twopool.policy.buffer import Trigger
from twopool.policy.dedup import Claim, Covered, Ticket
from twopool.policy.limits import Refusal
from twopool.policy.throttle import Throttle

TICKET = Ticket(0, 0)


def scheduler(*, buffer=None, batch=False, groups=None, **route):
    settings = None if buffer is None else BufferSettings(**buffer)
    return Scheduler(QueueRole.PRIMARY, settings, batch, Throttle(Route(**route)), groups)


def jobs(bodies, *, key=None, group=None, role=QueueRole.PRIMARY, at=0):
    made = []
    for body in bodies:
        delivery = SimpleNamespace(body=body.encode(), properties=b"")
        made.append(job := Job(delivery, SimpleNamespace(ended=Future()), role, at))
        job.claim, job.group = key and Claim(key, at), group
    return made


def bodies(runs):
    return ["".join(job.delivery.body.decode() for job in run.jobs) for run in runs]


def start(pool, verdict, now=0):
    runs = pool.take(9, now)
    return pool.decide(runs, [verdict for _ in pool.claim(runs)], now)


def test_runs_come_in_order_and_one_that_is_put_back_comes_first():
    pool = scheduler()
    pool.add(jobs("abc"), 0)
    first, second = pool.take(2, 0)
    pool.put_back([second], 0)
    assert bodies([first, *pool.take(9, 0)]) == ["a", "b", "c"]
    assert (pool.ready, pool.wake_at) == (0, math.inf)


def test_a_suspect_passes_the_buffer_and_runs_alone():
    pool = scheduler(buffer={}, batch=True)
    pool.add(jobs("ab") + jobs("s", role=QueueRole.SUSPECT), 0)
    runs = pool.take(9, 0)
    assert (bodies(runs), runs[0].is_isolated) == (["s"], True)


def test_a_buffer_flushes_when_full_and_asks_to_be_woken_for_the_rest():
    pool = scheduler(buffer={"size": 3, "max_wait": 2}, batch=True)
    pool.add(jobs("abcde"), 0)
    assert bodies(pool.take(9, 1.9)) == ["abc"]
    assert pool.wake_at == pytest.approx(2, abs=0.01)
    assert bodies(pool.take(9, pool.wake_at)) == ["de"]
    assert pool.flushes.total() == 2


def test_a_batch_that_ended_its_process_comes_back_in_halves():
    pool = scheduler(buffer={}, batch=True)
    pool.add(jobs("abcde"), 0)
    pool.flush(Trigger.STOP)
    (run,) = pool.take(9, 0)
    run.must_split = True
    pool.put_back([run], 0)
    assert bodies(pool.take(9, 0)) == ["ab", "cde"]


def test_waiting_duplicates_fold_and_the_latest_runs():
    pool = scheduler()
    pool.add(jobs("abc", key=b"k"), 0)
    (run,) = start(pool, TICKET)
    assert (bodies([run]), run.jobs[0].copies, len(pool.take_folded())) == (["c"], 3, 2)


def test_nothing_folds_into_a_job_that_has_started_or_left_or_lost_its_channel():
    for leave in (
        lambda pool, _: start(pool, TICKET),
        lambda pool, _: pool.remove(lambda _: True),
        lambda _, job: job.source.ended.set_result(None),
    ):
        pool = scheduler()
        pool.add(first := jobs("a", key=b"k"), 0)
        leave(pool, *first)
        pool.add(jobs("b", key=b"k"), 0)
        assert not pool.take_folded()
        assert bodies(pool.take(9, 0))[-1] == "b"


def test_a_job_that_the_store_finds_covered_needs_no_run():
    pool = scheduler()
    pool.add(covered := jobs("a", key=b"k"), 0)
    assert start(pool, Covered()) == []
    assert pool.take_folded() == covered


def test_a_rate_spreads_the_starts():
    pool, now, starts = scheduler(rate="2/s"), 0, []
    pool.add(jobs("abcdef"), 0)
    while pool.ready:
        starts += [now] * len(pool.take(9, now))
        now = pool.wake_at
    assert starts == pytest.approx([0, 0.5, 1.03, 1.53, 2.06, 2.56], abs=0.01)


def test_a_refusal_for_the_route_holds_all_and_one_for_a_group_holds_only_that():
    for is_for_route, then in ((True, []), (False, ["b"])):
        pool = scheduler(groups=FairQueue(16, None, is_limited=True))
        pool.add(jobs("a", group="x") + jobs("b", group="y"), 0)
        (run,) = pool.take(1, 0)
        pool.refused(1, [(run, Refusal(5, is_for_route, is_open=False))], 0)
        assert bodies(pool.take(9, 1)) == then
        assert sorted(then + bodies(pool.take(1, 5.1) + pool.take(1, 5.1))) == ["a", "b"]


def test_a_flood_leaves_a_quarter_of_the_slots_for_a_quiet_group():
    pool = scheduler(groups=FairQueue(16, None, is_limited=False))
    pool.add(jobs("f" * 100, group="flood"), 0)
    assert len(pool.take(16, 0)) == 12
    pool.add(jobs("q", group="quiet"), 0)
    assert bodies(pool.take(4, 0)) == ["q"]
    assert {job.group for job, _ in pool.take_excess(1)} == {"flood"}
    assert pool.noisy_groups() == ["flood"]


def test_groups_that_have_come_and_gone_take_no_memory_however_fast_they_came():
    pool = scheduler(groups=FairQueue(16, None, is_limited=False))
    tracemalloc.start()
    try:
        for n in range(6000):
            pool.add(jobs("a", group=str(n)), 0)
            pool.ended(pool.take(1, 0), 0)
        _, most_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert most_bytes < 2_500_000  # all of them would take over 5 MB
