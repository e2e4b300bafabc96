"""Which of the broker's policies would weaken a promise on twopool's queues and exchanges."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from twopool.broker.management import Record
from twopool.broker.port import Exchange, Queue
from twopool.topology.plan import NO_DELIVERY_LIMIT

_APPLIES_TO = {Queue: ("all", "queues", "quorum_queues"), Exchange: ("all", "exchanges")}


class Weakening(NamedTuple):
    policy: str
    key: str
    value: object
    harm: str


def weakenings(policies: Sequence[Record], item: Exchange | Queue) -> Iterator[Weakening]:
    """The broker applies the matching policy of highest priority, or any one of a tie.

    Its own report of a queue's policy lags, and is absent for a queue not yet declared.
    """
    matching = [policy for policy in policies if _matches(policy, item)]
    highest = max((policy["priority"] for policy in matching), default=0)
    for policy in matching:
        for key, value in policy["definition"].items():
            if policy["priority"] == highest and (harm := _harm(key, value, item)):
                yield Weakening(policy["name"], key, value, harm)


def _matches(policy: Record, item: Exchange | Queue) -> bool:
    if policy["apply-to"] not in _APPLIES_TO[type(item)]:
        return False
    try:
        return re.search(policy["pattern"], item.name) is not None
    except re.error:
        return True  # the broker's dialect of patterns is wider: assume the worst


def _harm(key: str, value: object, item: Exchange | Queue) -> str | None:
    match item, key:
        case Exchange(), "alternate-exchange" if key not in item.arguments:
            return "a message with no queue would be confirmed instead of returned"
        case Queue(), "overflow" if value != "reject-publish":
            return "dead letters can be lost"
        case Queue(), "message-ttl" | "expires":
            return "messages can move early or be deleted"
        case Queue(), "max-length" | "max-length-bytes":
            return "messages can be dropped, or retries refused"
        case Queue(), "delivery-limit" if value != NO_DELIVERY_LIMIT:
            return "messages can be dropped after redeliveries"
        case Queue(), "dead-letter-routing-key" if f"x-{key}" not in item.arguments:
            return "delayed messages would miss their route"
    return None
