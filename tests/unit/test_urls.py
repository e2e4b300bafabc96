import traceback
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from twopool.broker.management import Management
from twopool.config import describe, load_settings, parse_urls
from twopool.errors import ConfigError

PASSWORDS = st.lists(st.sampled_from([*"#@/%?:,[] \\", "zq", "12"]), max_size=6).map("".join)


@given(PASSWORDS)
@example("a#b@c/d%e")
def test_an_encoded_password_arrives_whole(password):
    (url,) = parse_urls(f"amqp://me:zq{quote(password, safe='')}@host/team")
    assert (url.password, describe(url)) == (f"zq{password}", "host:5672 (vhost team)")


@given(PASSWORDS)
@example("zq#zq@zq/zq%zq")
def test_no_part_of_an_unencoded_password_is_printed_or_taken_for_a_host(password):
    try:
        shown = " ".join(map(describe, parse_urls(f"amqp://me:{password}@host/team")))
    except ConfigError as error:
        shown = "".join(traceback.format_exception(error))
        assert "percent-encode" in shown
    else:
        assert shown == "host:5672 (vhost team)"
    assert "zq" not in shown


@pytest.mark.parametrize("between", [",", ", ", ";", " ; ", " ", "\n"])
def test_a_cluster_is_a_list(between):
    urls = parse_urls(f"amqps://me:a,b@one//{between}amqps://me:a,b@[::1]:9{between}")
    assert [describe(url) for url in urls] == ["one:5671 (vhost /)", "[::1]:9 (vhost /)"]
    assert {url.password for url in urls} == {"a,b"}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "host:5672",
        "http://me:zq@host",
        "amqp://me:zq",
        "amqp://me:zq@one,two",
        "amqp://me:zq@host:99999",
        "amqp://me:zq@one/a,amqp://me:zq@two/b",
        "amqps://me:zq@one,amqp://me:zq@two",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(text):
    with pytest.raises(ConfigError) as caught:
        parse_urls(text)
    assert "zq" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("amqp://me:zq@one:5672,two:5672/v", "a whole URL for each node"),
        ('"amqp://me:zq@one"', "no quotes"),
        ("amqp://me:zq@one;pyamqp://me:zq@two", "only Celery"),
    ],
)
def test_a_url_from_another_tool_is_told_what_to_change(text, words):
    with pytest.raises(ConfigError, match=words):
        parse_urls(text)


def test_settings_keep_their_secrets():
    settings = load_settings(
        url="amqp://me:zq@a", management_url="http://me:zq@b", dedup_url="redis://:zq@c"
    )
    assert "zq" not in f"{settings} {settings!r} {Management.of(settings)}"


@pytest.mark.parametrize(
    ("url", "management_url", "addresses"),
    [
        (
            "amqp://u:p@a/v,amqp://u:p@b:5672/v",
            None,
            ["http://u:p@a:15672/", "http://u:p@b:15672/"],
        ),
        ("amqps://u:p@a/v?cafile=ca", None, ["https://u:p@a:15671/?cafile=ca"]),
        ("amqp://u:p@a:5673/v", None, []),
        ("amqp://u:p@a/v", "https://b/mq", ["https://u:p@b/mq"]),
        ("amqp://u:p@a/v", "http://x:y@b", ["http://x:y@b"]),
    ],
)
def test_the_management_api_is_guessed_only_beside_a_usual_port(url, management_url, addresses):
    management = Management.of(load_settings(url=url, management_url=management_url))
    assert (list(map(str, management.addresses)), management.vhost) == (addresses, "v")
