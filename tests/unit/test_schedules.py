"""Schedules: their settings, their times, and what a worker sends after downtime or a change."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.integration.operating import twopool
from twopool import App, Config, ConfigError
from twopool.config import load_config
from twopool.config.periodic import Periodic
from twopool.schedules import progress, times
from twopool.testing import Harness

BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def config(route=None, **schedule):
    schedules = {"nightly": {"route": "reports", **schedule}}
    routes = {"reports": route or {}, "other": {}}
    return Config(namespace="shop", routes=routes, schedules=schedules)


def app_with(route=None, **schedule):
    app, seen = App(config(route, **schedule).only(["reports"])), []

    @app.handler("reports")
    async def report(message):
        seen.append(message)

    return app, seen


def ids(messages):
    return [message.message_id.removeprefix("nightly@") for message in messages]


@pytest.mark.parametrize(
    ("schedule", "said"),
    [
        ({}, "nightly.cron is required, or else every"),
        ({"cron": "0 3 * * *", "every": "1h"}, "not both"),
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "0 3 * *"}, "write minute, hour"),
        ({"cron": "0 0 3 * * *"}, "for seconds, use every"),
        ({"cron": "0 3 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 3 * * FUN"}, "bad day-of-week"),
        ({"cron": "0 3 */20 * 1#2"}, "no day matches"),
        ({"cron": "@daily", "timezone": "Europe/Berln"}, "did you mean 'Europe/Berlin'"),
        ({"cron": "@daily", "timezone": "new york"}, "did you mean 'America/New_York'"),
        ({"cron": "@daily", "timezone": "../../etc/passwd"}, "no such time zone"),
        ({"cron": "@daily", "timezone": "Europe"}, "no such time zone"),
        ({"cron": "@daily", "timezone": "localtime"}, "no such time zone"),
        ({"every": "1d", "timezone": "Europe/Berlin"}, "it needs cron"),
        ({"every": "10ms"}, "at least 1s"),
        ({"every": "1h", "missed": "all"}, "'once' or 'skip'"),
        ({"every": "1h", "body": {"x": float("nan")}}, "nightly.body"),
    ],
)
def test_a_bad_schedule_is_refused_at_load(schedule, said):
    with pytest.raises(ConfigError, match=said):
        config(**schedule)


def test_a_schedule_needs_its_route_and_goes_where_that_goes():
    with pytest.raises(ConfigError, match=r"schedules\.x\.route: .* did you mean 'reports'"):
        Config(
            namespace="a", routes={"reports": {}}, schedules={"x": {"route": "report", "every": 5}}
        )
    whole = config(cron="@daily", timezone="Europe/Berlin", body={"kind": ["a", {"b": 1}]})
    assert Config(**json.loads(json.dumps(whole.written()))) == whole
    assert whole.only(["reports"]).schedules == whole.with_concurrency(4, 1).schedules
    assert (list(whole.only(["reports"]).schedules), whole.only(["other"]).schedules) == (
        ["nightly"],
        {},
    )


def test_the_harness_runs_a_month():
    app, seen = app_with(cron="0 3 * * *", timezone="Europe/Berlin", body={"kind": "daily"})
    with Harness(app, now=NOON) as harness:
        harness.advance("30d")
        assert {run.pool for run in harness.runs} == {"secondary"}
    assert ids(seen) == [f"2030-01-{day:02}T02:00:00Z" for day in range(2, 32)]
    assert seen[0].data == {"kind": "daily"}


@pytest.mark.parametrize(
    ("cron", "day", "local"),
    [
        ("30 2 * * *", (3, 31), ["03:00+0200"]),
        ("0,30 2,3 * * *", (3, 31), ["03:00+0200", "03:30+0200"]),
        ("30 * * * *", (3, 31), ["00:30+0100", "01:30+0100", "03:30+0200", "04:30+0200"]),
        ("30 2 * * *", (10, 27), ["02:30+0200"]),
        ("30 * * * *", (10, 27), ["00:30+0200", "01:30+0200", "02:30+0200", "02:30+0100"]),
    ],
)
def test_both_changes_of_daylight_saving_even_across_restarts(cron, day, local):
    app, seen = app_with(cron=cron, timezone="Europe/Berlin")
    with Harness(app, now=datetime(2030, *day, tzinfo=BERLIN)) as harness:
        for _ in range(12):
            harness.advance("20m")
            harness.start()
    moments = (datetime.fromisoformat(each).astimezone(BERLIN) for each in ids(seen))
    assert [f"{moment:%H:%M%z}" for moment in moments] == local


@pytest.mark.parametrize(("missed", "late"), [("once", ["2031-01-01T12:00:00Z"]), ("skip", [])])
def test_downtime(missed, late):
    app, seen = app_with(every="30s", missed=missed)
    with Harness(app, now=NOON) as harness:
        harness.stop()
        harness.advance(timedelta(days=365, seconds=10))
        harness.start()
        harness.start()
        harness.advance("20s")
    assert ids(seen) == [*late, "2031-01-01T12:00:30Z"]


def test_a_changed_schedule_does_not_reach_back():
    app, seen = app_with(cron="0 3 * * *")
    with Harness(app, now=NOON) as harness:
        harness.advance("1d")
        app.config = config(cron="0 4 * * *").only(["reports"])
        harness.start()
        harness.start()
        harness.advance("1d")
    assert ids(seen) == ["2030-01-02T03:00:00Z", "2030-01-03T04:00:00Z"]


def test_ticks_with_one_body_are_no_duplicates_of_each_other():
    app, seen = app_with({"dedup": {"window": "1h"}}, every="1m")
    with Harness(app, now=NOON) as harness:
        harness.advance("3m1s")
    assert len(seen) == 3


@given(st.lists(st.tuples(st.sampled_from([2, 3]), st.integers(0, 9000)), max_size=12))
def test_two_versions_send_each_time_of_either_once_in_any_order_of_turns(turns):
    versions = {every: Periodic(route="r", every=every) for every in (2, 3)}
    start = now = 10**12
    known, sent = None, []
    for every, gap in [*turns, (2, 0), (3, 0)]:
        now += gap // 2
        ticks, known = progress.advance(versions[every], known, start, now)
        sent += ticks
    wanted = {tick for each in versions.values() for tick in times.between(each, start, now)}
    assert sorted(sent) == sorted(wanted)


def test_a_worker_whose_clock_was_far_ahead_does_not_silence_a_schedule():
    schedule, now = Periodic(route="r", every=10), 10**12
    _, ahead = progress.advance(schedule, None, now, now + 365 * 86_400_000)
    assert progress.advance(schedule, ahead, now, now + 10_000)[0] == [now + 10_000]


def test_the_command_lists_the_next_times(write):
    write(
        "twopool.toml",
        """
        namespace = "shop"
        routes.reports = {}
        [schedules.nightly]
        route = "reports"
        cron = "0 3 * * *"
        timezone = "Asia/Tokyo"
        body = { since = 2030-01-01 }
        """,
    )
    assert twopool("schedules").stdout.count("03:00:00+09:00") == 3
    listed = json.loads(twopool("schedules", "--json", "--count", 2).stdout)["schedules"]["nightly"]
    first, second = map(datetime.fromisoformat, listed["next"])
    assert timedelta(0) < first - datetime.now(UTC) <= second - first == timedelta(days=1)


def test_a_variable_overrides_a_schedule_whatever_its_spelling(write, monkeypatch):
    schedule = 'schedules.Nightly-run = { route = "r", cron = "@daily" }'
    write("twopool.toml", f'namespace = "shop"\nroutes.r = {{}}\n{schedule}')
    monkeypatch.setenv("TWOPOOL_SCHEDULES__NIGHTLY_RUN__CRON", "5 4 * * *")
    assert load_config().schedules["Nightly-run"].cron == "5 4 * * *"
    monkeypatch.setenv("TWOPOOL_SCHEDULES__NIGHTY_RUN__CRON", "5 4 * * *")
    with pytest.raises(ConfigError, match="no such schedule"):
        load_config()
