"""Which of the broker's policies would weaken a promise on twopool's queues and exchanges."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from twopool.broker.management import Management, Record
from twopool.broker.port import Exchange, Queue
from twopool.topology.plan import NO_DELIVERY_LIMIT, TTL

DELAYED_RETRY = "delayed-retry-type"

_APPLIES_TO = {Queue: ("all", "queues", "quorum_queues"), Exchange: ("all", "exchanges")}
# A quorum queue skips the whole of a policy that has one of these, and takes the next.
_NOT_FOR_QUORUM_QUEUES = {
    *("ha-mode", "ha-params", "ha-sync-mode", "ha-promote-on-shutdown", "ha-promote-on-failure"),
    *("max-priority", "queue-mode", "queue-master-locator"),
    *("max-age", "stream-max-segment-size-bytes", "initial-cluster-size"),
    *("selector-fields", "selector-field-max-bytes"),
}


class Weakening(NamedTuple):
    policy: str
    key: str
    value: object
    harm: str


@dataclass(frozen=True)
class Policies:
    """A vhost's policies. An item gets at most one of each kind."""

    regular: Sequence[Record]
    operator: Sequence[Record] = ()
    queues: dict[str, Record] | None = None  # the broker's word on each quorum queue that exists

    @classmethod
    def read(cls, management: Management) -> Self:
        regular, operator = management.policies(), management.operator_policies()
        queues = management.queue_totals() if regular or operator else []
        return cls(regular, operator, {q["name"]: q for q in queues if q["type"] == "quorum"})

    def weakenings(self, item: Exchange | Queue) -> Iterator[Weakening]:
        regular, operator = self._in_force(item)
        # Of two numbers the smaller counts. Of two words, the operator's does.
        overruled = {k for p in operator for k, v in p["definition"].items() if isinstance(v, str)}
        for policies, ignored in ((regular, overruled), (operator, set())):
            for policy in policies:
                for key, value in policy["definition"].items():
                    if key not in ignored and (harm := _harm(key, value, item)):
                        yield Weakening(policy["name"], key, value, harm)

    def _in_force(self, item: Exchange | Queue) -> tuple[list[Record], list[Record]]:
        """The broker's own choice where it tells it, and otherwise what it would choose."""
        regular, operator = _likely(self.regular, item), _likely(self.operator, item)
        record = (self.queues or {}).get(item.name) if isinstance(item, Queue) else None
        if record and record.get("state") == "running":
            regular = [each for each in self.regular if each["name"] == record.get("policy")]
            if "operator_policy" in record:  # RabbitMQ 3 does not say
                operator = [p for p in self.operator if p["name"] == record["operator_policy"]]
        return regular, operator


def _likely(policies: Sequence[Record], item: Exchange | Queue) -> list[Record]:
    """The broker applies the matching policy of highest priority, or any one of a tie."""
    matching = [policy for policy in policies if _matches(policy, item) is not False]
    certain = [policy["priority"] for policy in matching if _matches(policy, item)]
    return [policy for policy in matching if not certain or policy["priority"] >= max(certain)]


def _matches(policy: Record, item: Exchange | Queue) -> bool | None:
    """None if it cannot be told, for the broker's dialect of patterns is wider."""
    if policy["apply-to"] not in _APPLIES_TO[type(item)]:
        return False
    if isinstance(item, Queue) and not _NOT_FOR_QUORUM_QUEUES.isdisjoint(policy["definition"]):
        return False
    try:
        return re.search(policy["pattern"], item.name) is not None
    except re.error:
        return None


def _harm(key: str, value: object, item: Exchange | Queue) -> str | None:
    match item, key, value:
        case Exchange(), "alternate-exchange", _ if key not in item.arguments:
            return "a message with no queue would be confirmed instead of returned"
        case Queue(), "overflow", _ if value != "reject-publish":
            return "dead letters can be lost"
        case Queue(), "message-ttl", int(ms) if ms >= int(item.arguments.get(TTL, ms + 1)):
            return None  # the queue's own is shorter, and wins
        case Queue(), "message-ttl" | "expires", _:
            return "messages can move early or be deleted"
        case Queue(), "max-length" | "max-length-bytes", _:
            return "messages can be dropped, or retries refused"
        case Queue(), "delivery-limit", int(limit) if 0 <= limit < NO_DELIVERY_LIMIT:
            return "messages can be dropped after redeliveries"
        case Queue(), "dead-letter-routing-key", _ if f"x-{key}" not in item.arguments:
            return "delayed messages would miss their route"
        case Queue(), _, _ if key == DELAYED_RETRY and value != "disabled":
            return "messages that a worker or a command hands back are hidden for a while"
    return None
