"""The relay: it publishes committed rows, and deletes each only once the broker has confirmed it.

Relays take turns, a batch at a time, so together they keep the order that one would.
"""

import logging
import math
import time
from collections.abc import Callable

from twopool.config import Config
from twopool.errors import AccessRefused, ConfigError, OutcomeUnknown, TwopoolError
from twopool.observe.report import Report
from twopool.outbox import metrics
from twopool.outbox.batch import BatchSender, Outcomes, Route
from twopool.outbox.rows import State
from twopool.outbox.table import Table
from twopool.publisher.blocking import finish
from twopool.publisher.bulk import AnySender

log = logging.getLogger("twopool.relay")

RETRY_AFTER = 1  # seconds, for a blocked route or a lost database
RETRY_SILENT_AFTER = 30  # for a route that gives no answer, and so holds up the others at each try
COUNT_EVERY = 1
STUCK_AFTER = 60


class Relay:
    """Moves one table's rows to the broker. `poll` is its pause when it finds none."""

    def __init__(self, table: Table, sender: AnySender, config: Config | None, poll: float) -> None:
        self._table = table
        self._batches = BatchSender(sender, config)
        self._poll = poll
        self._retry_at: dict[Route, float] = {}
        self._count_at = -math.inf
        self._has_waiting = False  # rows that are blocked, or behind one that was
        self._faults: dict[str, str] = {}
        self._looped_at = time.monotonic()

    def run(self, is_stopping: Callable[[], bool]) -> None:
        """A database that fails at the start is an error. One that fails later is waited for."""
        database = self._table.database
        try:
            self._count()
        except database.errors as error:
            raise TwopoolError(f"cannot read the outbox: {_cause(error)}") from None
        log.info("the relay is ready")
        while not is_stopping():
            self._looped_at = time.monotonic()
            try:
                pause = self.step()
                self._note("database", None)
            except database.errors as error:
                self._note("database", _cause(error))
                database.close()
                pause = RETRY_AFTER
            time.sleep(pause)

    def step(self) -> float:
        """Move a batch if there is one, and say how long to pause."""
        began = time.monotonic()
        is_due = began >= self._count_at
        if is_due:
            self._count()
        if self._table.has_ready() or (is_due and self._has_waiting):
            with self._table.turn() as is_mine:
                if is_mine:
                    self._move(tidy=is_due and self._has_waiting)
                    return 0
            return self._poll
        # A table that is slow to read, for want of a vacuum, is read less often.
        return max(self._poll, min(time.monotonic() - began, 1))

    def report(self) -> Report:
        is_stuck = time.monotonic() - self._looped_at > STUCK_AFTER + self._poll
        stuck = ["the database does not answer"] if is_stuck else []
        return Report({}, [*self._faults.values(), *stuck], stuck)

    def _move(self, *, tidy: bool) -> None:
        began = time.monotonic()
        blocked = self._table.blocked()
        due = [row for row, route in blocked.items() if self._retry_at.get(route, 0) <= began]
        rows = self._table.read(due)
        if not self._batches.can_address(rows):
            raise ConfigError("a row names no namespace, so the relay needs a twopool.toml")
        outcomes = finish(self._batches.send(rows, set(blocked.values()), began))
        self._record(outcomes, tidy=tidy or bool(due))
        self._report(outcomes)
        self._retry_at = {route: at for route, at in self._retry_at.items() if at > began}
        for route, (row, error) in outcomes.blocked.items():
            is_silent = row.state == State.BLOCKED and isinstance(error, OutcomeUnknown)
            if is_silent and outcomes.published:
                self._retry_at[route] = began + RETRY_SILENT_AFTER
            else:
                self._retry_at[route] = began + RETRY_AFTER / 2  # so at the next count

    def _record(self, outcomes: Outcomes, *, tidy: bool) -> None:
        table = self._table
        with table.writing():
            table.delete([row.id for row in outcomes.published])
            table.mark([row.id for row in outcomes.behind], State.BEHIND)
            for row, error in outcomes.refused:
                table.mark([row.id], State.REFUSED, str(error))
            for row, error in outcomes.blocked.values():
                table.mark([row.id], State.BLOCKED, str(error))
            if tidy:
                table.release()

    def _report(self, outcomes: Outcomes) -> None:
        metrics.PUBLISHED.inc(len(outcomes.published))
        for row, error in outcomes.refused:
            log.error("set row %d aside: %s", row.id, error, extra={"route": row.route})
        for row, error in outcomes.blocked.values():
            if row.state != State.BLOCKED:
                text = "set row %d aside, with its route's later rows, and will keep trying: %s"
                log.warning(text, row.id, error, extra={"route": row.route})
        for row in outcomes.published:
            if row.state == State.BLOCKED:
                log.info("the route takes messages again", extra={"route": row.route})
        if isinstance(outcomes.fault, AccessRefused):  # a restart may bring a new password
            raise outcomes.fault
        if outcomes.fault or outcomes.published:
            self._note("broker", str(outcomes.fault) if outcomes.fault else None)

    def _count(self) -> None:
        began = time.monotonic()
        counts = self._table.count()
        metrics.show_backlog(counts)
        self._has_waiting = State.BLOCKED in counts or State.BEHIND in counts
        self._count_at = began + max(COUNT_EVERY, 20 * (time.monotonic() - began))

    def _note(self, server: str, fault: str | None) -> None:
        if fault is None:
            if self._faults.pop(server, None):
                log.info("the %s is back", server)
        elif self._faults.get(server) != (text := f"the {server} failed: {fault}"):
            self._faults[server] = text
            log.warning("%s; the relay will keep trying", text)


def _cause(error: Exception) -> str:
    """The driver's own first line. SQLAlchemy would add the statement and its parameters."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0] or type(error).__name__
