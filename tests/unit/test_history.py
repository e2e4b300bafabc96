"""Rates, waits and shares of the ladder, from one reading after another."""

import json
import math
from dataclasses import replace

import pytest

from twopool.config import Route
from twopool.console.charts import columns
from twopool.fleet.reports import WorkerReport
from twopool.headers import QueueRole
from twopool.observe.histogram import SECONDS, Histogram
from twopool.operate.history import History
from twopool.operate.messages.selection import Selection
from twopool.operate.messages.summary import Row, Summary
from twopool.operate.problems import find_problems
from twopool.operate.status import QueueStatus, Status

ROUTES = {"a": Route(), "b": Route()}


def status(ladder=0, secondary=0, **workers):
    def queue(route, role):
        return QueueStatus(secondary * ((route, role) == ("a", "secondary")), 1, 0, 0, 0)

    routes = {route: {role: queue(route, role) for role in QueueRole} for route in ROUTES}
    reports = [WorkerReport(name, "host", 1, "1", 0, {}, each) for name, each in workers.items()]
    return Status("shop", routes, ladder, 0, [], None, workers=reports)


def waits(*seconds):
    histogram = Histogram(SECONDS)
    for each in seconds:
        histogram.add(each)
    return {"wait_seconds a primary": histogram.read()}


def test_a_worker_that_joins_or_leaves_makes_no_spike():
    history = History(ROUTES)
    history.add(0, status(old={"runs a primary": [900]}, same={}))
    assert math.isnan(history.latest("a").runs)
    history.add(10, status(new={"runs a primary": [5000]}, same={"runs a primary": [30]}))
    assert (history.latest("a").runs, history.latest("b").runs, history.latest().runs) == (3, 0, 3)


def test_a_wait_is_of_recent_messages_only_and_a_long_one_is_a_problem():
    history = History(ROUTES)
    history.add(0, status(w=waits(*[0.002] * 1000)))
    history.add(10, now := status(w=waits(*[0.002] * 1000, 4, 4)))
    assert history.latest("a").median_wait == 3.75
    [problem] = find_problems(now, history, None)
    assert problem.text == "fresh messages of route a wait 3.75s to start, and 0 are queued"


def test_a_wait_in_a_buffer_is_no_problem_and_stays_out_of_the_total():
    history = History(ROUTES | {"a": Route(buffer={"max_wait": "12s"})})
    history.add(0, status(w={}))
    history.add(20, now := status(w=waits(12, 12)))
    assert history.latest("a").median_wait == 20
    assert math.isnan(history.latest().median_wait)
    assert find_problems(now, history, None) == []


def test_overflow_counts_with_its_own_pool():
    history = History(ROUTES)
    history.add(0, replace(status(secondary=1), overflow={"a": 30}, secondary_overflow={"a": 10}))
    now = history.latest("a")
    assert (now.overflow, now.secondary, now.backlog) == (20, 11, 31)


def test_a_look_at_the_ladder_makes_no_dip():
    history = History(ROUTES)
    history.add(0, status(ladder=900))
    history.add(2, replace(status(ladder=5), ladder_is_held=True))
    history.add(4, status(ladder=800))
    assert [point.waiting for point in history.last(3)] == [900, 900, 800]


def test_a_gap_is_drawn_as_one_and_old_points_go():
    history = History(ROUTES)
    for at in range(0, 4000, 100):
        history.add(at, status(secondary=at, w={"runs a primary": [at]}))
    history.add_gap(4000)
    history.add(4100, status(secondary=7, w={"runs a primary": [9000]}))
    drawn = json.loads(columns(history, "a", 250, 4100))
    assert (drawn["backlog"], drawn["runs"]) == ([3900, None, 7], [1, None, None])
    assert history.times[0] == 500


def test_a_routes_share_of_the_ladder_follows_its_failures_from_the_last_look():
    history = History(ROUTES)
    history.add(0, status(ladder=100, w={}))
    assert math.isnan(history.latest("b").waiting)

    scheduled = Row({"route": "b", "reason": "scheduled"}, None, count=100, next_due=9000)
    history.shares.count(Summary(Selection(), ("route", "reason"), [scheduled]))
    counters = {"messages a primary retried": [500], "messages a secondary succeeded": [50]}
    history.add(2, status(ladder=540, secondary=30, w=counters))
    assert [history.latest(route).waiting for route in ROUTES] == pytest.approx([420, 120])

    history.add(3, status(ladder=100, secondary=30, w=counters))  # none of b's is due yet
    assert [history.latest(route).waiting for route in ROUTES] == [0, 100]

    history.add(4, status(ladder=0, w=counters))
    assert [history.latest(route).waiting for route in ROUTES] == [0, 0]
