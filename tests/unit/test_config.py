import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twopool.config import (
    Config,
    Kind,
    Primary,
    Rate,
    Route,
    Schedule,
    format_duration,
    load_config,
    load_settings,
    parse_duration,
)
from twopool.errors import ConfigError

SHOP = 'namespace = "shop"\n[routes.emails]\n'


def load(text):
    Path("twopool.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config()


def refusal(text):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_namespace_and_a_route_are_enough():
    route = load(SHOP).route("emails")
    assert (route.kind, route.timeout) == (Kind.PAYLOAD, 60)
    assert (route.primary.concurrency, route.secondary.concurrency) == (16, 4)
    assert route.retry == Schedule(attempts=20, first=1, factor=2, longest=600, jitter=0.2)
    assert {route.rate, route.breaker, route.buffer, route.dedup} == {None}


def test_defaults_merge_key_by_key_and_false_turns_one_off():
    config = load("""
        namespace = "shop"
        [defaults]
        retry = { attempts = 3, first = "5s" }
        breaker = {}
        rate = "5/10s"
        [routes.a]
        retry.attempts = 7
        [routes.b]
        breaker = false
        rate = false
    """)
    a, b = config.routes.values()
    assert (a.retry.attempts, a.retry.first, b.retry.attempts) == (7, 5, 3)
    assert (a.breaker.failures, a.rate) == (20, Rate(5, 10))
    assert (b.breaker, b.rate) == (None, None)


def test_models_and_tables_give_the_same_configuration():
    defaults = {"timeout": "5s"}
    tables = {"a": {"primary": {"concurrency": 8}, "rate": "3/m"}}
    models = {"a": Route(primary=Primary(concurrency=8), rate=Rate(3, 60))}
    first, second = (Config(namespace="s", defaults=defaults, routes=r) for r in (tables, models))
    assert first == second
    assert first.route("a").timeout == 5


def test_an_unset_secondary_follows_the_primary_and_a_set_one_stays():
    config = Config(namespace="s", routes={"a": {}, "b": {"secondary": {"concurrency": 2}}})
    for primary, expected in ((40, [10, 2]), (2, [1, 2])):
        routes = config.with_concurrency(primary, None).routes.values()
        assert [route.secondary.concurrency for route in routes] == expected
    with pytest.raises(ConfigError, match="should not exceed"):
        config.with_concurrency(None, 17)


def test_choosing_routes_guesses_a_typo():
    config = Config(namespace="s", routes={"emails": {}, "prices": {}})
    assert list(config.only(["prices"]).routes) == ["prices"]
    with pytest.raises(ConfigError, match="did you mean 'emails'"):
        config.only(["email"])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('timout = "5s"', "routes.emails.timout: unknown key; did you mean 'timeout'?"),
        ("concurrency = 2", "unknown key; did you mean 'primary.concurrency'?"),
        ("attempts = 2", "unknown key; did you mean 'retry.attempts'?"),
        ("retry.atempts = 2", "retry.atempts: unknown key; did you mean 'attempts'?"),
        ('timeout = "5 ticks"', "routes.emails.timeout = '5 ticks': write a duration"),
        ("timeout = 0", "timeout = 0: should be at least 1ms"),
        ("timeout = nan", "timeout = nan"),
        ("timeout = true", "timeout = True"),
        ("buffer.size = 10001", "size = 10001: should be less than or equal to 10000"),
        ("primary.concurrency = true", "concurrency = True: should be a number"),
        ("primary.concurrency = 0", "concurrency = 0"),
        ('primary.demote_after = "50d"', "should be at most 49d"),
        ("secondary.concurrency = 17", "17: should not exceed primary.concurrency = 16"),
        ('kind = "refrence"', "kind = 'refrence': should be 'payload', 'reference'"),
        ("rate = 200", 'rate = 200: write a rate such as "200/s"'),
        ('rate = "0/s"', "write a rate"),
        ('retry.first = "1h"', "first = 1h: longer than longest = 10m"),
        ("retry.factor = 0.5", "factor = 0.5"),
        ('dedup.key = "sku"', "'sku': choose from body, message_id"),
        ('kind = "counter"\ndedup = {}', "every message of a counter counts"),
        ('bind = { exchange = "e" }', "should be a list"),
        ('bind = [{ key = "k" }]', "bind.0.exchange is required"),
        ('bind = [{ exchange = "shop.dlx" }]', "retries pass through 'shop.dlx'"),
        (f'bind = [{{ exchange = "e", key = "{"é" * 128}" }}]', "at most 255 bytes"),
        ("[routes.delay]", "the delay ladder uses that name"),
        ('[routes."a.b"]', "'a.b': a name is 1 to 60 letters"),
        ("[defaults]\nretri = {}", "defaults.retri: unknown key; did you mean 'retry'?"),
        ("timeout = 5s", "not valid TOML"),
        ('timeout =\u00a0"5s"', "line 3, column 10); there is a no-break space there"),
        ("timeout = \u201c5s\u201d", "a left double quotation mark"),
        ("x = " + "[" * 5000, "nested too deeply"),
        ("[routes.order.created]", "routes.order.created: a route's name cannot have a dot"),
        ('[routes.a.b.c]\nkind = "signal"', "routes.a.b: a route's name cannot have a dot"),
        ('[routes.user.rate]\ntimeout = "1s"', "routes.user.rate: a route's name cannot have"),
        ("[routes.emails.retri]\nattempts = 2", "retri: unknown key; did you mean 'retry'?"),
        ("bufer = {}", "did you mean 'buffer'?"),
        ('rate = "10/fortnight"', "rate = '10/fortnight': write a rate"),
        ('rate = "0.5/s"', "a whole count"),
        ("a" + ".a" * 30_000 + " = 1", "a key is nested too deeply; the limit is 16"),
        ("[a" + " . 'b#'" * 30_000 + "]", "a key is nested too deeply"),
        ('x = { a = "#", a' + '."\\""' * 30_000 + " = 1 }", "a key is nested too deeply"),
        ("x = " + "{ a.a.a.a.a.a.a.a = " * 150 + "1" + "}" * 150, "nested too deeply"),
        ("x = " + '"\\' * 200_000, "not valid TOML"),
        ("timeout = 0x" + "f" * 10_000, "a number has more than 64 bits"),
        (
            "".join(f"[routes.r{n}]\n" for n in range(500))
            + "[defaults]\n"
            + "".join(f"k{n} = 1\n" for n in range(500)),
            "inherit over 200,000 values",
        ),
        ("#" * 2**20, "larger than 1 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_setting_is_named_with_its_value_and_its_rule(line, words):
    assert words in refusal(SHOP + line)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "namespace is required"),
        ('namespace = "shop"', "routes is required"),
        ('namespace = "shop"\n[routes]', "add at least one"),
        ('namespace = "shop"\n[route.a]', "did you mean 'routes'"),
        ('namespace = "amq"\n[routes.a]', "RabbitMQ keeps that name"),
        ('namespace = "my shop"\n[routes.a]', "namespace = 'my shop': a name is"),
        (SHOP.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named(text, words):
    assert re.match(f"twopool.toml: .*{re.escape(words)}", refusal(text))


def test_dots_in_text_and_comments_are_no_keys():
    key = ".".join("a" * 40)
    config = load(f'{SHOP}bind = [{{ exchange = \'e\', key = """{key}""" }}] # {key}')
    assert config.route("emails").bind[0].key == key


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("10/min", Rate(10, 60)),
        ("10 / minute", Rate(10, 60)),
        ("5/sec", Rate(5, 1)),
        ("1000/hour", Rate(1000, 3600)),
        ("2/day", Rate(2, 86400)),
        ("5/10 seconds", Rate(5, 10)),
    ],
)
def test_a_rate_may_spell_its_unit_out(text, rate):
    assert load(f'{SHOP}rate = "{text}"').route("emails").rate == rate


def test_a_missing_file_points_at_init():
    with pytest.raises(ConfigError, match=r"no such file.*twopool init"):
        load_config()


def test_a_url_written_into_the_file_is_not_printed():
    assert "hunter2" not in refusal('url = "amqp://me:hunter2@host"\n' + SHOP)


def test_files_saved_on_windows_read_the_same():
    plain = load(SHOP + 'timeout = "7s"')
    Path(".env").write_bytes(b"\xef\xbb\xbfTWOPOOL_ROUTES__EMAILS__TIMEOUT=7s\r\n")
    assert load(b"\xef\xbb\xbf" + SHOP.replace("\n", "\r\n").encode()) == plain


def test_a_flag_beats_the_environment_which_beats_dotenv_which_beats_the_file(monkeypatch):
    prefix = "TWOPOOL_ROUTES__SEND_MAIL__"
    Path(".env").write_text(
        f"{prefix}TIMEOUT=2s\n{prefix}RETRY__ATTEMPTS=2\nTWOPOOL_URL=amqp://dotenv\nOTHER=1"
    )
    monkeypatch.setenv(f"{prefix}RETRY__ATTEMPTS", "3")
    monkeypatch.setenv(f"{prefix}BREAKER", "false")
    monkeypatch.setenv("TWOPOOL_NAMESPACE", "staging")
    config = load("""
        namespace = "shop"
        [routes.Send-Mail]
        timeout = "1s"
        breaker = {}
        retry = { attempts = 1, first = "9s" }
    """)
    route = config.route("Send-Mail")
    assert (config.namespace, route.timeout, route.breaker) == ("staging", 2, None)
    assert (route.retry.attempts, route.retry.first) == (3, 9)
    assert load_settings(url=None).urls[0].host == "dotenv"
    monkeypatch.setenv("TWOPOOL_URL", "amqp://environment")
    assert load_settings(url=None).urls[0].host == "environment"
    assert load_settings(url="amqp://flag").urls[0].host == "flag"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("ROUTES__EMAIL__TIMEOUT", "5s", "no such route; did you mean 'emails'"),
        ("ROUTES__EMAILS__TIMEOUT", "soon", "overrides: routes.emails.timeout = 'soon'"),
        ("ROUTES__EMAILS__TIMOUT", "5s", "did you mean 'timeout'"),
        ("ROUTES", "emails", "TWOPOOL_ROUTES: "),
    ],
)
def test_a_bad_override_is_refused(monkeypatch, name, value, words):
    monkeypatch.setitem(os.environ, f"TWOPOOL_{name}", value)
    assert words in refusal(SHOP)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("250ms", 0.25),
        ("30s", 30),
        ("1h30m", 5400),
        ("1h 30m", 5400),
        ("1.5", 1.5),
        ("0", 0),
        ("2 hours 5min", 7500),
        ("20 milliseconds", 0.02),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "s", "-1s", "1h30", "1,5s", "1M", "inf", "999999999d"])
def test_what_is_not_a_duration(text):
    with pytest.raises(ConfigError):
        parse_duration(text)


@given(st.floats(0.1, 1e9))
def test_a_printed_duration_reads_back_nearly_the_same(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05)


@given(st.integers(1, 200), st.floats(1, 10), st.floats(0.001, 600))
def test_a_schedule_spans_the_sum_of_its_delays(attempts, factor, first):
    schedule = Schedule(attempts=attempts, factor=round(factor, 3), first=first)
    assert schedule.span() == pytest.approx(sum(map(schedule.delay, range(1, attempts))))


def test_delays_grow_to_the_longest_and_never_overflow():
    delays = [Schedule().delay(attempt) for attempt in (1, 2, 3, 11, 2**31)]
    assert delays == [1, 2, 4, 600, 600]
