"""Analysis of saved traces, and its predictions against the real worker on a virtual clock."""

import asyncio
import json
import random
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.integration.operating import twopool
from twopool import App, Config
from twopool.analyze import advice
from twopool.testing import Harness

VERSION_ONE = """\
{"twopool-trace":1,"source":"route prices","route":"prices","kind":null,"by":["json:sku"],\
"seconds":2.0,"messages":4,"missed":true}
[0,"00000000000000aa",10]
[500,"00000000000000aa",10]
[900,null,30]
[1500000,"00000000000000bb",20]
"""


def traffic(shape):
    """Pairs of a time in milliseconds and a key, over 12 seconds."""
    chance = random.Random(shape)
    times = {
        "steady": range(0, 12_000, 20),
        "bursty": [start + n // 2 for start in range(0, 12_000, 3000) for n in range(150)],
        "sparse": sorted(chance.sample(range(12_000), 30)),
    }[shape]
    return [(time, min(int(chance.paretovariate(0.8)), 40)) for time in times]


def analyze(messages, *options, **heading):
    heading |= {"source": "test", "route": "prices", "seconds": 12, "messages": len(messages)}
    rows = [{"twopool-trace": 1, **heading}, *([t * 1000, f"{key:x}", 9] for t, key in messages)]
    Path("trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return report_of("trace.jsonl", *options)


def report_of(path, *options):
    done = twopool("analyze", "--from", path, "--json", *options)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def advised(report):
    return Config(namespace="shop", **tomllib.loads(report["advice"]["toml"]))


def real_runs(config, messages, cost, batch):
    app = App(config)

    @(app.batch if batch else app.handler)("prices")
    async def handle(message):
        await asyncio.sleep(cost)

    with Harness(app) as harness:
        for time, key in messages:
            harness.advance(time / 1000 - harness.elapsed)
            harness.publish("prices", key)
        harness.drain()
        return len(harness.runs)


@pytest.mark.parametrize("shape", ["steady", "bursty", "sparse"])
@pytest.mark.parametrize(
    ("kind", "cost", "batch"),
    [
        *((k, c, False) for k in ("payload", "reference", "signal") for c in (0.002, 0.7)),
        ("counter", 0.002, True),
        ("counter", 0.7, False),
        ("reference", 0.7, True),
    ],
)
def test_with_the_advice_applied_the_worker_runs_as_often_as_predicted(shape, kind, cost, batch):
    messages = [(time, 1 if kind == "signal" else key) for time, key in traffic(shape)]
    report = analyze(messages, "--kind", kind, "--cost", cost, *["--batch"] * batch, kind=kind)
    runs = real_runs(advised(report), messages, cost, batch)
    assert runs == pytest.approx(report["advice"]["runs"], rel=0.1)


def test_the_profile_counts_duplicates_bursts_and_hot_keys():
    messages = traffic("bursty")
    keys = [key for _, key in messages]
    report = analyze(messages)

    assert report["duplicate_share"] == 1 - len(set(keys)) / 600
    assert (report["rate"], report["busiest_second"], report["bursts"]) == (50, 150, 4)
    assert report["longest_pause"] == 2.926
    assert report["hottest"][0]["messages"] == keys.count(1)
    assert analyze(traffic("steady"))["bursts"] == 1


def test_it_asks_for_the_kind_and_the_cost_and_advises_nothing_without_them():
    for options, asked in ((("--cost", "1s"), "--kind"), (("--kind", "reference"), "--cost")):
        report = analyze(traffic("steady"), *options)
        assert report["advice"] is None
        assert [asked in note for note in report["notes"]] == [True]


@pytest.mark.parametrize("cost", ["1ms", "2s", "10m"])
def test_a_counter_is_never_folded(cost):
    report = analyze(traffic("steady"), "--kind", "counter", "--cost", cost, by=["json:sku"])
    assert advised(report).route("prices").dedup is None
    assert report["advice"]["runs"] == 600


def test_waiting_is_advised_only_where_it_pays_and_within_the_limit():
    def advice_for(shape, cost, *options):
        report = analyze(traffic(shape), "--kind", "reference", "--cost", cost, *options)
        return report["advice"] | {"route": advised(report).route("prices")}

    assert advice_for("sparse", "1ms")["setting"] == "no waiting"
    assert advice_for("steady", "20ms")["saved_share"] > 0.6
    assert advice_for("steady", "20ms", "--max-delay", "250ms")["longest_delay"] < 0.32
    slow = advice_for("steady", "3s")
    assert slow["route"].primary.concurrency > slow["busy_slots"] > 4


def test_advice_names_the_key_that_the_trace_was_hashed_with():
    options = ("--kind", "payload", "--cost", "1s")
    route = advised(analyze(traffic("steady"), *options)).route("prices")
    assert route.dedup.key == ("routing_key", "body")

    analyze(traffic("sparse"), kind="signal")
    refused = twopool("analyze", "--from", "trace.jsonl", *options)
    assert (refused.exit_code, "of signals" in refused.stderr) == (2, True)


def test_several_processes_give_the_same_report_as_one(monkeypatch):
    options = ("--kind", "reference", "--cost", "20ms")
    alone = analyze(traffic("bursty"), *options)
    monkeypatch.setattr(advice, "_WORTH_PROCESSES", 0)
    assert analyze(traffic("bursty"), *options) == alone


def test_a_buffer_that_always_fills_is_no_slower_for_a_longer_wait(monkeypatch):
    monkeypatch.setattr(advice, "_FOLDING_SIZE", 7)
    report = analyze([(time, 1 + time) for time in range(0, 12_000, 10)], "--kind", "reference")
    buffers = [each for each in report["settings"] if each["setting"].startswith("buffer")]
    assert len(buffers) > 2
    assert {(each["runs"], round(each["longest_delay"], 3)) for each in buffers} == {(1200, 0.06)}


def test_a_fault_deep_in_a_trace_is_named_by_its_line():
    analyze([(time, 1) for time in range(2500)], "--kind", "counter")
    trace = Path("trace.jsonl")
    trace.write_text(trace.read_text().replace("[2000000,", "\n[5,"))
    refused = twopool("analyze", "--from", "trace.jsonl")
    assert "line 2003: its time is out of order" in refused.stderr


def test_a_long_trace_is_counted_whole_and_replayed_in_part(monkeypatch):
    monkeypatch.setattr(advice, "MOST_REPLAYED", 100)
    report = analyze(traffic("steady"), "--kind", "counter", "--cost", "1s")
    assert (report["messages"], report["advice"]["runs"]) == (600, 100)
    assert report["advice"]["busy_slots"] == 50
    assert "first 100 messages" in report["notes"][0]


@pytest.mark.parametrize("saved", [VERSION_ONE, "\ufeff" + VERSION_ONE.replace("\n", "\r\n\r\n")])
def test_a_trace_of_version_one_is_read_and_saved_again_unchanged(saved):
    Path("old").write_bytes(saved.encode())
    report = report_of("old", "--save", "new")
    assert (report["duplicate_share"], report["without_key"], report["missed"]) == (0.25, 1, True)
    assert Path("new").read_text() == VERSION_ONE


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('trace":1', 'trace":2', "version 1 only"),
        ("twopool-trace", "other", "not a trace"),
        ('"messages":4', '"messages":5', "cut short: 4 of 5"),
        ('"messages":4', '"messages":3', "line 5"),
        ('"messages":4', '"messages":9999999', "less than or equal to 2000000"),
        ("[900,", "[1,", "line 4: its time is out of order"),
        ("null,30]", "null", "line 4 should be"),
    ],
)
def test_a_damaged_trace_is_refused_with_its_cause(old, new, cause):
    Path("trace").write_text(VERSION_ONE.replace(old, new))
    done = twopool("analyze", "--from", "trace")
    assert done.exit_code == 2
    assert cause in done.stderr


@pytest.mark.parametrize("messages", [[], [(0, 1)], traffic("steady")], ids=len)
def test_any_trace_is_printed_and_drawn(messages):
    analyze(messages)
    options = ("--kind", "reference", "--cost", "20ms", "--plot", "plot.svg")
    done = twopool("analyze", "--from", "trace.jsonl", *options)
    assert ("[routes.prices]" if messages else "No message came") in done.stdout
    assert ElementTree.parse("plot.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--plot", "plot.png"], "plot extra"),
        (["--plot", "plot.gif"], ".svg or .png"),
        (["--save", "no/folder"], "cannot write"),
        (["--by", "sku"], "--by = 'sku': choose from body"),
        (["--for", "0s"], "above zero"),
        (["prices"], "one of ROUTE"),
    ],
)
def test_bad_usage_is_refused_before_it_listens(monkeypatch, free_port, options, cause):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    done = twopool(
        "analyze", "--exchange", "x", "--url", f"amqp://127.0.0.1:{free_port}/", *options
    )
    assert done.exit_code == 2
    assert cause in done.stderr
