import json
import logging

import pytest

from twopool.cli.logs import JsonFormatter, TextFormatter
from twopool.log_limit import MOST_KINDS, LogLimit

HOSTILE = "a\nERROR forged\r\x1b[2J\x9b\u2028\udcff amqp://me:s3cr@t@host/"


def record(text):
    error = ValueError(text)
    facts = {"msg": "%s", "args": (text,), "message_id": text, "route": "emails", "attempt": 2}
    return logging.makeLogRecord({**facts, "exc_info": (ValueError, error, None)})


def test_text_from_others_forges_no_line_and_sends_no_escape_code():
    first, *rest = TextFormatter().format(record(HOSTILE)).split("\n")
    assert "route='emails' attempt=2 message_id=" in first
    assert rest
    assert all(line.startswith("  | ") for line in rest)
    assert all(line.isprintable() for line in (first, *rest))


def test_json_is_one_printable_line_with_the_extras():
    line = JsonFormatter().format(record(HOSTILE))
    entry = json.loads(line)
    assert line.isprintable()
    assert (entry["route"], entry["attempt"]) == ("emails", 2)
    assert entry["exception"].startswith("ValueError: a\nERROR forged")


@pytest.mark.parametrize("formatter", [TextFormatter(), JsonFormatter()])
def test_a_password_in_a_url_is_hidden(formatter):
    written = formatter.format(record(HOSTILE))
    assert written.count("amqp://me:***@host/") == 3
    assert "s3cr" not in written


@pytest.mark.parametrize(
    "text", ["x" * 1_000_000, "x\n" * 500_000, "://a:" * 200_000], ids=range(3)
)
def test_a_huge_error_is_cut(text):
    assert len(TextFormatter().format(record(text))) < 20_000


async def test_repeats_are_counted_until_they_pause(caplog):
    limit = LogLimit(logging.getLogger("twopool"), "it failed")
    assert [limit.is_news("A") for _ in range(3)] == [True, False, False]
    limit.flush()
    assert not limit.is_news("A")
    limit.flush()
    limit.flush()
    assert limit.is_news("A")
    assert caplog.messages == ["it failed 2 more times: A", "it failed 1 more times: A"]


async def test_endless_kinds_of_error_are_counted_together(caplog):
    limit = LogLimit(logging.getLogger("twopool"), "it failed")
    assert sum(limit.is_news(str(n)) for n in range(1000)) == MOST_KINDS
    limit.flush()
    assert caplog.messages == [f"it failed {1000 - MOST_KINDS} more times: other kinds"]
