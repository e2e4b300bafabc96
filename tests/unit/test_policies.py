import pytest

from twopool.broker.port import Exchange, Queue
from twopool.topology.policies import weakenings

QUEUE = Queue("shop.emails.primary", {"x-dead-letter-routing-key": "emails"})


def policy(definition, pattern="^shop", priority=0, to="all"):
    keys = ("name", "definition", "pattern", "priority", "apply-to")
    return dict(zip(keys, ("p", definition, pattern, priority, to), strict=True))


def found(item, *policies):
    return [weakening.key for weakening in weakenings(policies, item)]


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
        policy({"max-length": 5}, pattern="^other"),
        policy({"max-length": 5}, to="classic_queues"),
        policy({"max-length": 5}, to="exchanges"),
    ],
)
def test_other_policies_do_not(harmless):
    assert found(QUEUE, harmless) == []


def test_only_the_highest_priority_counts_and_a_tie_counts_whole():
    limit = policy({"max-length": 5})
    assert found(QUEUE, limit, policy({"ha-mode": "all"}, priority=1)) == []
    assert found(QUEUE, policy({"ha-mode": "all"}), limit) == ["max-length"]


def test_an_alternate_exchange_would_hide_unroutable_messages():
    catch_all = policy({"alternate-exchange": "void"})
    assert found(Exchange("shop", "direct"), catch_all) == ["alternate-exchange"]
    assert found(Exchange("shop.dlx", "direct", {"alternate-exchange": "x"}), catch_all) == []
