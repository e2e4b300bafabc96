"""`twopool publish`."""

import json
import signal
import subprocess
import time

import pytest
from pamqp.commands import Basic

from tests.integration.operating import declare, twopool
from tests.support import eventually, fields
from tests.support.commands import TWOPOOL
from tests.support.proxy import Proxy
from twopool.process_group import process_group

PRIMARY, SECONDARY = "shop.emails.primary", "shop.emails.secondary"


@pytest.fixture
def config(write):
    write("twopool.toml", 'namespace = "shop"\n[routes.emails]\n')


@pytest.fixture
def declared(config, client):
    declare()


def bodies(client, queue=PRIMARY):
    return [message.body for message in client.take(queue)]


def test_one_body_keeps_its_bytes_and_takes_its_options(declared, client):
    body = '{ "to":"zoë",  "n": 1.10 }'
    options = ("--key", "k", "--header", "a=b=c", "--message-id", "m1", "--expires", "1h")
    done = twopool("publish", "emails", body, *options, "--json")

    assert json.loads(done.stdout) == {"published": 1, "message_id": "m1"}
    [message] = client.take(PRIMARY)
    assert message.body == body.encode()
    assert fields(message.properties)["content_type"][1:] == b"application/json"
    assert (message.header("a"), message.header("twopool-key")) == ("b=c", "k")
    assert (
        3_599_000 < message.header("twopool-expires") - message.header("twopool-sent") < 3_601_000
    )

    assert (
        twopool("publish", "emails", "--raw", "--pool", "secondary", input=b"\xff\n\0").exit_code
        == 0
    )
    assert bodies(client, SECONDARY) == [b"\xff\n\0"]


def test_scheduled_messages_reach_the_secondary_queue_and_are_not_early(config, client):
    declare(ladder=True)
    twopool("publish", "emails", "1", "--at", "2020-10-25T02:30:00+01:00")
    [past] = client.take(SECONDARY)
    assert past.header("twopool-due") == 1603589400000

    began = time.time()
    twopool("publish", "emails", "--delay", "1s", input="2\n")
    [delayed] = eventually(lambda: client.take(SECONDARY))
    assert began + 1 <= delayed.header("twopool-due") / 1000 <= time.time()


def test_lines_keep_their_order_and_bytes_however_the_file_was_saved(declared, client):
    lines = [b'{"n":  %d, "pad": "%s"}' % (n, b"x" * 1500) for n in range(200)]
    lines[7] = '{"body": "a\u2028b", "about": {}, "properties_base64": "AAA="}'.encode()
    done = twopool("publish", "emails", input=b"\xef\xbb\xbf\r\n" + b"\r\n \r\n".join(lines))

    assert done.stdout == "Published 200 message(s).\n"
    messages = client.take(PRIMARY)
    assert [message.body for message in messages] == lines
    assert len({fields(message.properties)["message_id"] for message in messages}) == 200


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"n": ', "not JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (b"[" * 100_000, "recursion limit"),
        (b'{"twopool-export": 2}', "version 1 only"),
        (b'{"twopool-export": 1, "body": "", "properties_base64": "gA=="}', "cut short"),
    ],
    ids=["json", "encoding", "nesting", "version", "properties"],
)
def test_a_bad_line_is_named_and_only_those_before_it_are_published(declared, client, bad, cause):
    done = twopool("publish", "emails", input=b"1\n\n2\n" + bad + b"\n3\n")

    assert done.exit_code == 1
    [error] = done.stderr.splitlines()
    assert error.startswith("Error: line 4: ")
    assert cause in error
    assert error.endswith("Published the 2 message(s) before that line, and none from it on.")
    assert bodies(client) == [b"1", b"2"]


def test_a_body_that_has_the_exports_key_is_sent_only_when_asked(declared, client):
    line = '{"twopool-export": 1, "mine": true}'
    assert "--verbatim" in twopool("publish", "emails", input=line).stderr
    assert twopool("publish", "emails", "--verbatim", input=line).exit_code == 0
    assert bodies(client) == [line.encode()]


def test_a_slow_pipe_is_published_as_it_comes_until_interrupted(declared, client):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with process_group([TWOPOOL, "publish", "emails", "--json"], **pipes) as process:
        for count, text in enumerate([b"1\n", b"2\n3"], start=1):
            process.stdin.write(text)
            process.stdin.flush()
            eventually(lambda count=count: client.count(PRIMARY) == count)
        process.send_signal(signal.SIGINT)
        account = json.loads(process.stdout.read())

    assert account == {"published": 2, "stopped_at": 3, "in_doubt": None, "error": "interrupted"}
    assert bodies(client) == [b"1", b"2"]


def test_a_lost_connection_loses_no_line(declared, client, url):
    with Proxy(url) as proxy:
        cut = proxy.trap(Basic.Ack, to_broker=False, cut=True)
        done = twopool("publish", "emails", "--url", proxy.url, input="1\n2\n3\n")
    assert cut.is_set()
    assert done.stdout == "Published 3 message(s).\n"
    assert set(bodies(client)) == {b"1", b"2", b"3"}


def test_an_undeclared_route_publishes_nothing_and_says_so(config, url):
    for options in ((), ("--delay", "1s")):
        done = twopool("publish", "emails", *options, input="1\n2\n")
        assert done.exit_code == 1
        assert "twopool declare" in done.stderr
        assert done.stderr.endswith("Nothing was published.\n")


def test_lines_after_one_that_the_broker_refused_are_named_as_in_doubt(declared, client):
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with process_group([TWOPOOL, "publish", "emails"], **pipes) as process:
        process.stdin.write(b"1\n")
        process.stdin.flush()
        eventually(lambda: client.count(PRIMARY))
        client.delete_queue(PRIMARY)
        _, error = process.communicate(b"2\n3\n4\n")
    assert error.startswith(b"Error: line 2: ")
    assert error.endswith(b"Lines 3 to 4 may have been published too, but no other.\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["email", "1"], "did you mean 'emails'"),
        (["emails", "{to: ada}"], "--raw"),
        (["emails", "1", "--at", "2030-01-01T09:00"], "no time zone"),
        (["emails", "--at", "tomorrow"], "a time with its zone"),
        (["emails", "--delay", "1s", "--pool", "primary"], "secondary pool"),
        (["emails", "--delay", "1s", "--at", "2030-01-01T09:00Z"], "--delay or --at"),
        (["emails", "--header", "a"], "NAME=VALUE"),
        (["emails", "--message-id", "m"], "one BODY"),
    ],
)
def test_bad_usage_is_refused_before_the_broker_is_needed(config, free_port, arguments, cause):
    done = twopool("publish", *arguments, "--url", f"amqp://127.0.0.1:{free_port}/", input="1\n")
    assert done.exit_code == 2
    assert cause in done.stderr
