import pytest

from twopool.broker.port import Exchange, Queue
from twopool.topology.policies import Policies

QUEUE = Queue("shop.emails.primary", {"x-dead-letter-routing-key": "emails"})


def policy(definition, pattern="^shop", priority=0, to="all"):
    keys = ("name", "definition", "pattern", "priority", "apply-to")
    return dict(zip(keys, ("p", definition, pattern, priority, to), strict=True))


def found(item, *policies, operator=()):
    return [weakening.key for weakening in Policies(policies, operator).weakenings(item)]


@pytest.mark.parametrize(
    "key",
    ["overflow", "message-ttl", "expires", "max-length", "max-length-bytes", "delivery-limit"],
)
def test_a_limit_weakens_a_queue(key):
    assert found(QUEUE, policy({key: "drop-head" if key == "overflow" else 5})) == [key]


@pytest.mark.parametrize(
    "harmless",
    [
        policy({"overflow": "reject-publish", "queue-leader-locator": "balanced"}),
        policy({"dead-letter-routing-key": "loses to the argument"}),
        policy({"delivery-limit": -1}),
        policy({"delayed-retry-type": "disabled"}),
        policy({"max-length": 5, "ha-mode": "all"}),
        policy({"max-length": 5}, pattern="^other"),
        policy({"max-length": 5}, to="classic_queues"),
        policy({"max-length": 5}, to="exchanges"),
    ],
)
def test_other_policies_do_not(harmless):
    assert found(QUEUE, harmless) == []


def test_only_the_highest_priority_counts_and_a_tie_counts_whole():
    limit = policy({"max-length": 5})
    assert found(QUEUE, limit, policy({"target-group-size": 3}, priority=1)) == []
    assert found(QUEUE, policy({"target-group-size": 3}), limit) == ["max-length"]


@pytest.mark.parametrize("shield", [{"ha-mode": "all"}, {"queue-mode": "lazy"}, {"max-age": "1D"}])
def test_a_policy_that_a_quorum_queue_skips_hides_no_other(shield):
    assert found(QUEUE, policy({"max-length": 5}), policy(shield, priority=9)) == ["max-length"]


def test_a_pattern_that_cannot_be_read_may_apply_and_hides_no_other():
    unreadable = policy({"expires": 5}, pattern=r"\p{L}", priority=9)
    assert found(QUEUE, policy({"max-length": 5}), unreadable) == ["max-length", "expires"]


@pytest.mark.parametrize("kind", ["all", "failed", "returned"])
def test_delayed_retry_hides_messages(kind):
    delayed = policy({"delayed-retry-type": kind, "delayed-retry-min": 5000})
    assert found(QUEUE, delayed) == ["delayed-retry-type"]


def test_what_loses_to_the_operator_or_to_the_queues_own_ttl_is_harmless():
    safe = [policy({"overflow": "reject-publish"})]
    assert found(QUEUE, policy({"overflow": "drop-head"}), operator=safe) == []
    level = Queue("shop.delay.00", {"x-message-ttl": 125})
    assert found(level, policy({"message-ttl": 125})) == []
    assert found(level, policy({"message-ttl": 124})) == ["message-ttl"]


def test_an_alternate_exchange_would_hide_unroutable_messages():
    catch_all = policy({"alternate-exchange": "void"})
    assert found(Exchange("shop", "direct"), catch_all) == ["alternate-exchange"]
    assert found(Exchange("shop.dlx", "direct", {"alternate-exchange": "x"}), catch_all) == []
