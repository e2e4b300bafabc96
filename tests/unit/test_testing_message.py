"""`twopool.testing.message` gives what a worker would."""

import pytest
from pydantic import BaseModel

from tests.support.apps import one_route, taking
from twopool import ConfigError, Park
from twopool.testing import Harness, message

FACTS = "data body attempt pool copies redelivered stopping state key group message_id"
FACTS += " headers properties exchange routing_key failure"


class Order(BaseModel):
    id: int


def facts(given):
    return {name: getattr(given, name) for name in FACTS.split()}


@pytest.mark.parametrize("data", [Order(id=1), {"id": 1}, b"\xff", None])
def test_it_is_like_a_workers_message_on_each_attempt(data):
    options = {"message_id": "a", "correlation_id": "b", "key": "c", "group": "d", "type": "e"}
    options["headers"] = {"tenant": "acme"}
    app = one_route(taking(type(data)), retry={"attempts": 2})
    with Harness(app) as harness:
        harness.fail("work")
        harness.publish("work", data, **options)
        harness.drain()
        real = [facts(run.message) for run in harness.runs]
    options |= {"exchange": "shop", "routing_key": "work"}
    assert real == [facts(message(data, attempt=attempt, **options)) for attempt in (1, 2)]


def test_it_has_what_a_test_sets_and_keeps_a_failure():
    made = message(1, pool="secondary", state="db", copies=3, redelivered=True, stopping=True)
    made.fail(Park("no"))
    assert (made.pool, made.state, made.copies) == ("secondary", "db", 3)
    assert (made.redelivered, made.stopping, type(made.failure)) == (True, True, Park)
    assert made.message_id != message(1).message_id


@pytest.mark.parametrize("options", [{"attempt": 0}, {"pool": "third"}, {"data": float("nan")}])
def test_what_no_worker_could_get_is_refused(options):
    with pytest.raises(ConfigError):
        message(**{"data": 1} | options)
