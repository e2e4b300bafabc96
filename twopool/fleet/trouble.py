"""What to do when the broker refuses one of the fleet's queues."""

import logging
from collections.abc import Callable

from twopool.errors import AccessRefused, BrokerError, Rejected
from twopool.fleet.peers import PAUSE_IF_REFUSED, grant
from twopool.topology.names import Names

log = logging.getLogger("twopool.worker")

PAUSE = 1


def explain(fault: BrokerError, names: Names) -> str | None:
    """What a person must do about it, if waiting will not help."""
    code = fault.code if isinstance(fault, Rejected) else 0
    return {403: grant(names), 404: "run `twopool declare`"}.get(code)


class Trouble:
    """A worker goes on without that queue, says so once, and asks for a missing one to be made."""

    def __init__(self, names: Names, repair: Callable[[], None]) -> None:
        self._names = names
        self._repair = repair
        self._told: dict[str, tuple[str, int]] = {}

    def handle(self, purpose: str, fault: BrokerError) -> float:
        """The seconds to wait before the next try."""
        if isinstance(fault, AccessRefused):
            raise fault
        advice = explain(fault, self._names)
        told, times = self._told.get(purpose, ("", 0))
        if (cause := advice or str(fault)) != told:
            log.warning("this worker cannot %s: %s", purpose, cause)
            times = 0
        self._told[purpose] = cause, times + 1
        if isinstance(fault, Rejected) and fault.code == 404:
            self._repair()
            return min(PAUSE * 2.0 ** min(times, 5), PAUSE_IF_REFUSED)
        return PAUSE_IF_REFUSED if advice else PAUSE

    def is_over(self, purpose: str) -> None:
        self._told.pop(purpose, None)
