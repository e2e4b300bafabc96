"""Messages that pass the pipeline together are still accounted for one by one."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twopool.clock import Clock
from twopool.config import Route
from twopool.executors.base import RunnerId
from twopool.executors.packing import PART_BYTES, Work, decode_work, encode_in_parts
from twopool.executors.results import INSTANT, Results
from twopool.headers import QueueRole
from twopool.observe.meter import Meter
from twopool.pipeline.execute import Execution
from twopool.pipeline.job import Job, Run
from twopool.pipeline.schedule import Scheduler
from twopool.policy.dedup import Claim, Ticket
from twopool.policy.retry import Failure
from twopool.policy.throttle import Throttle
from twopool.wire.frames import Delivery

PRIMARY = QueueRole.PRIMARY
SECONDS = {"instant": INSTANT / 10, "slow": 2, "failed": INSTANT / 10}
FATES = [*SECONDS, "instant", "instant", "failed", "returned", "timed out", "crashed"]
LAGS = st.sampled_from([0, 0, 0, 5])  # how many later calls end before it


def jobs(count):
    source = SimpleNamespace(ended=Future())
    deliveries = (Delivery(tag, False, b"\0\0", b"\0\0", b"%d" % tag) for tag in range(count))
    return [Job(delivery, source, PRIMARY, 0) for delivery in deliveries]


def tags(runs):
    return [job.delivery.tag for run in runs for job in run.jobs]


def scheduler(count):
    made = Scheduler(PRIMARY, None, False, Throttle(Route()), in_series=True)
    made.add(jobs(count), 0)
    return made


def test_a_scheduler_gives_out_exactly_as_many_calls_as_are_asked_for():
    pool = scheduler(600)
    taken = [pool.take(count, 0) for count in (1, 0, 300, 999)]
    assert [tags(runs) for runs in taken] == [[0], [], [*range(1, 301)], [*range(301, 600)]]


def test_a_surplus_is_taken_from_the_middle_of_a_series_and_a_return_goes_first():
    pool = scheduler(300)
    assert [job.delivery.tag for job in pool.remove_last(60)] == [*range(240, 300)]
    pool.put_back(pool.take(10, 0), 0)
    assert tags(pool.take(3, 0)) == [0, 1, 2]
    assert tags(pool.take(999, 0)) == [*range(3, 240)]


def keyed_series(made):
    """Some of its jobs have no key, and so no ticket."""
    for job in made:
        job.claim = Claim(job.delivery.body, 0) if job.delivery.tag % 3 else None
    tickets = [(job, job.claim, Ticket(1, 0)) for job in made if job.claim]
    return Run(made, is_series=True, tickets=tickets)


def meet(execution, results, work, fate):
    """What an executor tells of one call."""
    if fate in SECONDS:
        report = {0: tuple(Failure("failed"))} if fate == "failed" else None
        results.add(work.number, 10, 10 + SECONDS[fate], report)
    elif fate == "returned":
        execution.on_returned([work.number])
    elif fate == "crashed":
        execution.on_killed([work.number], Failure("crashed", crashed=True))
    else:
        execution.on_cancelled(work.number)
        results.add(work.number, 10, 10, None)


@given(
    st.lists(st.tuples(st.sampled_from(FATES), LAGS, st.booleans()), min_size=1),
    st.integers(1, 9),
)
def test_each_call_of_a_series_meets_its_own_fate_in_any_order(calls, length):
    given_out, ended, returned, late = [], [], [], []
    executors = SimpleNamespace(open=lambda *_: SimpleNamespace(submit=given_out.extend))
    execution = Execution(executors, RunnerId("work", PRIMARY), 4, 60, Clock())
    execution.on_runs_ended, execution.on_runs_returned = ended.extend, returned.extend
    execution.on_overdue_ended = late.extend
    made, results = jobs(len(calls)), Results()
    execution.start([keyed_series(made[at : at + length]) for at in range(0, len(made), length)])
    assert execution.busy_slots == min(len(made), 4)

    for work in sorted(given_out, key=lambda work: work.number + calls[work.delivery.tag][1]):
        fate, _, is_last_of_a_turn = calls[work.delivery.tag]
        meet(execution, results, work, fate)
        if is_last_of_a_turn:
            execution.on_ended(results.take())
    execution.on_ended(results.take())

    fates = dict.fromkeys(tags(returned), "returned")
    for run in ended:
        assert [ticket[0] for ticket in run.tickets] == [job for job in run.jobs if job.claim]
        each = (run.ended - run.began) / len(run.jobs)
        for job in run.jobs:
            failure = (run.failures or {}).get(job)
            fate = failure.text if failure else "slow" if each > 1 else "instant"
            fates[job.delivery.tag] = "timed out" if "TimeoutError" in fate else fate
    assert sorted(tags(ended + returned)) == [*range(len(made))]
    assert fates == {tag: fate for tag, (fate, _, _) in enumerate(calls)}
    assert sorted(tags(late)) == [tag for tag, fate in sorted(fates.items()) if fate == "timed out"]
    assert not execution.runs
    assert not execution.overdue


def test_instant_successes_in_a_row_share_one_result_and_each_is_counted():
    results, meter = Results(), Meter("work", PRIMARY, False, Clock())
    for number in range(1, 501):
        results.add(number, number, number + 1e-5, None)
    [(first, count, began, ended, _)] = results.take()
    meter.ran([Run(jobs(count), is_series=True, began=began, ended=ended)])
    assert (first, meter.runs, meter.durations.counts[0]) == (1, 500, 500)
    assert meter.durations.sum == pytest.approx(500e-5)


def test_large_bodies_go_to_a_handler_process_in_parts_and_in_order():
    sizes = [9, PART_BYTES * 2, *[PART_BYTES // 3] * 9]
    work = [
        Work(Delivery(n, False, b"", b"", bytes(size)), None, n) for n, size in enumerate(sizes)
    ]
    parts = list(map(decode_work, encode_in_parts(work)))
    assert [each.number for part in parts for each in part] == [*range(len(sizes))]
    assert all(sum(sizes[each.number] for each in part) <= PART_BYTES for part in parts[2:])
    assert [len(part) for part in parts[:2]] == [1, 1]
