"""Measurements of the operator's commands, from the start of the process to its end."""

import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import psutil

from bench.bare import BareClient, Sample
from bench.results import Figures
from bench.trial import Trial, TrialError
from twopool.envelope import Envelope
from twopool.headers import Headers, QueueRole
from twopool.policy import ladder
from twopool.topology.names import Names, Target
from twopool.wire.properties import Properties

ROUTE, NAMES = "orders", Names("bench")
HOURS_MS = ladder.ttl_ms(16)
POLL_SECONDS = 0.02
ERRORS, GROUPS = 5, 200


def command(trial: Trial, line: str, count: int = 100_000, removes: float = 0) -> Figures:
    """`line` is the command's arguments, and `removes` the share of messages that it takes."""
    count, folder = int(count * trial.scale), Path(trial.job.folder)
    (folder / "twopool.toml").write_text(f'namespace = "{NAMES.namespace}"\n[routes.{ROUTE}]')
    is_waiting = line.startswith("waiting")
    queue = NAMES.level(16) if is_waiting else NAMES.queue(ROUTE, QueueRole.PARKED)

    run(trial, "declare")
    run(trial, line)  # on no messages, so that its code is compiled
    trial.client.fill(_failed_messages(count, is_waiting))
    is_bare = trial.entrant.role == "limit"
    seconds, cpu, memory = _bare(trial, queue, count, removes) if is_bare else run(trial, line)
    trial.expect("its consumers to go", lambda: not trial.client.inspect(queue)[1])
    if (left := trial.client.inspect(queue)[0]) != count - round(count * removes):
        raise TrialError(f"it left {left} of {count} messages")
    figures = {"rate": count / seconds, "cpu": 1e6 * cpu / count, "messages": count}
    return figures if is_bare else figures | {"memory": memory / 1e6}


def _bare(trial: Trial, queue: str, count: int, removes: float) -> tuple[float, float, int]:
    """The broker's share of the work alone: no process starts, and nothing is decoded."""
    url, began, cpu = trial.job.url, time.monotonic(), time.process_time()
    with closing(BareClient(url)) as reader, closing(BareClient(url)) as sender:
        if removes:
            reader.move(queue, count, _replayed_message(), sender)
        else:
            reader.look(queue, count)
        trial.expect("its consumers to go", lambda: not trial.client.inspect(queue)[1])
    return time.monotonic() - began, time.process_time() - cpu, 0


def _replayed_message() -> bytes:
    now = int(time.time() * 1000)
    headers = _headers(0, now).afresh().replace(sent=now, replayed=now)
    return _message(0, headers, NAMES.target(ROUTE, QueueRole.SECONDARY))


def _failed_messages(count: int, is_waiting: bool) -> Iterator[bytes]:
    """As a worker writes them, each with an id and times of its own."""
    began = int(time.time() * 1000) - count
    role, delay_ms = (QueueRole.SECONDARY, HOURS_MS) if is_waiting else (QueueRole.PARKED, 0)
    target = NAMES.target(ROUTE, role, delay_ms)
    for number, at in enumerate(range(began, began + count)):
        headers = _headers(number, at)
        if is_waiting:
            yield _message(number, headers.replace(due=at + delay_ms), target)
        else:
            yield _message(number, headers.replace(reason="exhausted", parked=at), target)


def _headers(number: int, failed_at: int) -> Headers:
    return Headers(
        sent=failed_at - 60_000,
        group=f"customer-{number % GROUPS}",
        exchange=NAMES.exchange,
        routing_key=ROUTE,
        attempts=3,
        error=f"ConnectionError: server {number % ERRORS} refused the connection",
        first_failed=failed_at - 59_000,
        last_failed=failed_at,
    )


def _message(number: int, headers: Headers, to: Target) -> bytes:
    fields = {"content_type": b"application/json", "message_id": b"%032x" % number}
    body = (b'{"id": %d, "note": "' % number).ljust(218, b"x") + b'"}'
    home = (NAMES.namespace, ROUTE) if to.marks else None
    properties, _ = Envelope(Properties(fields), body, headers).seal(headers, to.marks, home)
    return Sample("", to.exchange, to.key, properties, body).encoder()(body)


def run(trial: Trial, line: str) -> tuple[float, float, int]:
    """Seconds, CPU seconds and the most resident bytes."""
    folder = Path(trial.job.folder)
    env = {name: text for name, text in os.environ.items() if "TWOPOOL_" not in name}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    env |= {"TWOPOOL_URL": trial.job.url, "PYTHONPATH": str(trial.source)}
    arguments = [sys.executable, "-c", "from twopool.cli.main import main; main()", *line.split()]
    began, cpu, memory = time.monotonic(), _children_cpu(), 0
    with (folder / "output").open("wb") as output:
        process = psutil.Popen(arguments, cwd=folder, env=env, stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = max(memory, process.memory_info().rss)
            time.sleep(POLL_SECONDS)
    if process.returncode:
        raise TrialError((folder / "output").read_text(errors="replace")[-2000:])
    return time.monotonic() - began, _children_cpu() - cpu, memory


def _children_cpu() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
