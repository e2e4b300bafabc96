"""What people do through the console: offered with a count, started once, and logged."""

import asyncio
import logging
import secrets
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from starlette.exceptions import HTTPException

from twopool.analyze.report import Report
from twopool.console.jobs import Job
from twopool.console.recent import Recent
from twopool.text import safe, without_passwords

log = logging.getLogger("twopool.console")

MOST_OFFERED, MOST_KEPT, MOST_RUNNING = 1000, 100, 4
MOST_RESULTS = 5  # exports and reports, which are large


@dataclass
class Done:
    text: str
    file: Path | None = None
    report: Report | None = None


@dataclass(eq=False)
class Action:
    """Its id cannot be guessed, and starts it at most once."""

    title: str  # such as "Replay 12 parked messages"
    scope: str  # such as "route is emails"
    back: str  # the page that it came from
    work: Callable[["Action", Job[Done]], Awaitable[Done]]
    changes: bool = True
    stop: asyncio.Event | None = None  # for work that can end early and still give a result
    id: str = field(default_factory=lambda: secrets.token_urlsafe(16))
    user: str = ""
    job: Job[Done] | None = None


class Actions:
    """The only way from a request to a change, so the only place that checks for read-only."""

    def __init__(self, read_only: bool) -> None:
        self.read_only = read_only
        self.started: list[Action] = []  # the newest first
        self._offered: Recent[str, Action] = Recent(MOST_OFFERED)
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def offer(self, action: Action) -> Action:
        self._check(action)
        self._offered.put(action.id, action)
        return action

    def find(self, action_id: str) -> Action:
        started = (action for action in self.started if action.id == action_id)
        if action := next(started, None) or self._offered.get(action_id):
            return action
        raise HTTPException(
            404, "The console no longer knows that action. It may have been restarted since."
        )

    def start(self, action: Action, user: str) -> Job[Done]:
        if action.job is not None:  # a second click
            return action.job
        self._check(action)
        if sum(not _has_ended(each) for each in self.started) >= MOST_RUNNING:
            raise HTTPException(429, f"{MOST_RUNNING} actions are running. Wait for one to end.")
        action.user = user
        _record(action, user, "began")
        action.job = Job(lambda job: _logged(action, job))
        self._offered.drop(action.id)
        self.started.insert(0, action)
        self._trim()
        return action.job

    async def stop(self, action: Action, user: str) -> None:
        if action.job and not action.job.ended:
            _record(action, user, "asked to stop")
            if action.stop:
                action.stop.set()
            else:
                await action.job.cancel()

    def file_for(self, action: Action) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="twopool-console-")
        return Path(self._folder.name, action.id)

    async def close(self) -> None:
        await asyncio.gather(*(action.job.cancel() for action in self.started if action.job))
        if self._folder:
            self._folder.cleanup()
            self._folder = None

    def _check(self, action: Action) -> None:
        if action.changes and self.read_only:
            raise HTTPException(403, "This console is read-only.")

    def _trim(self) -> None:
        results = [action.job.result for action in self.started if action.job]
        for done in [each for each in results if each and (each.file or each.report)][
            MOST_RESULTS:
        ]:
            if done.file:
                with suppress(FileNotFoundError):
                    done.file.unlink()
            done.file = done.report = None
        older = self.started[MOST_KEPT:]
        self.started[MOST_KEPT:] = [action for action in older if not _has_ended(action)]


def _has_ended(action: Action) -> bool:
    return bool(action.job and action.job.ended)


async def _logged(action: Action, job: Job[Done]) -> Done:
    try:
        done = await action.work(action, job)
    except BaseException as fault:
        _record(action, action.user, "did not finish", str(fault) or "It was stopped.")
        raise
    _record(action, action.user, "finished", done.text)
    return done


def _record(action: Action, user: str, event: str, result: str = "") -> None:
    """As a warning, which Python prints even where nobody has set up logging."""
    line = f"{user} {event}: {action.title} ({action.scope}). {result}".strip()
    log.warning("%s", safe(without_passwords(line)))
