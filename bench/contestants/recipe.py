"""The usual recipe for retries, by hand: a TTL queue that dead-letters into a work queue."""

from typing import Any

from bench.work import job

_SAFE = {
    "x-queue-type": "quorum",
    "x-dead-letter-exchange": "",
    "x-dead-letter-strategy": "at-least-once",
    "x-overflow": "reject-publish",
}


def queue_for(route: str, lane: str) -> str:
    if lane == "scheduled":
        return f"{route}.wait"
    return f"{route}.second" if lane == "retried" and job.two_queues else route


def queues(route: str) -> dict[str, dict[str, Any]]:
    """The arguments of each of the route's queues, by name."""
    wait, second = queue_for(route, "scheduled"), queue_for(route, "retried")
    work = {**_SAFE, "x-dead-letter-routing-key": wait}
    waiting = {**_SAFE, "x-dead-letter-routing-key": second, "x-message-ttl": int(job.delay * 1000)}
    return {route: work, second: work, wait: waiting}
