"""One measurement of one contestant, on a vhost and in a folder of its own."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any
from urllib.request import urlopen

import psutil

from bench.arena import ROOT, Arena, Link
from bench.bare import BareClient, Sample
from bench.entrants import Entrant
from bench.job import CUSTOMER, KEY, SENT, SERIAL, Job, Letter
from bench.probe import DONE, FAILED, Probe
from tests.support.redis_server import RedisServer
from twopool.devbroker.processes import LOOPBACK, reserved_port, scratch_folder
from twopool.process_group import process_group

PATIENCE = 60
POLL_SECONDS = 0.005
SCRAPE_SECONDS = 0.25
LAST_ACK_SECONDS = 3
QUIET_SECONDS = 0.35  # twopool may hold acks for 0.25 s while it changes its prefetch
FRESH_PER_SECOND = 100
DISTINCT_KEYS = 100
BURSTS_A_SECOND = 100

_BOOKKEEPING = re.compile(r"\.fleet:|:journal\.")  # twopool's queues that hold no work
_OUTCOME = re.compile(r'outcome="(\w+)".*} (\S+)')


class TrialError(Exception):
    pass


@dataclass(frozen=True)
class Reading:
    time: float
    done: int
    cpu: float
    broker_cpu: float


def _cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def replayed(samples: list[Sample], count: int, customers: Sequence[int]) -> Iterator[bytes]:
    """The frames of the samples in turn, each time with a new id and the next customer."""
    forms = [(sample.encoder(), sample.body) for sample in samples]
    serial, key, customer = SERIAL.encode(), KEY.encode(), b"%d" % CUSTOMER
    for number in range(count):
        encode, body = forms[number % len(forms)]
        body = body.replace(customer, b"%d" % (100_000 + customers[number % len(customers)]), 1)
        body = body.replace(serial, b"%010d" % number, 1)
        yield encode(body.replace(key, b"%04d" % (number % DISTINCT_KEYS), 1))


def send(url: str, messages: list[bytes], rate: int | None) -> None:
    """On a connection of its own, as another producer would."""
    step, begin = rate // BURSTS_A_SECOND if rate else len(messages), time.monotonic()
    with closing(BareClient(url)) as client:
        for number, start in enumerate(range(0, len(messages), step)):
            time.sleep(max(0, begin + number / BURSTS_A_SECOND - time.monotonic()))
            client.fill(messages[start : start + step])


class Trial:
    def __init__(
        self, arena: Arena, entrant: Entrant, job: Job, link: Link, scale: float, stack: ExitStack
    ) -> None:
        self.entrant = entrant
        self.scale = scale  # of every count and length of time: 1, or less for a quick run
        self._arena = arena
        self._folder = stack.enter_context(scratch_folder())
        url = stack.enter_context(arena.node.vhost())
        self._vhost = url.rpartition("/")[2]
        self.client = stack.enter_context(closing(BareClient(url)))
        self.probe = Probe(str(self._folder))
        self.source = arena.released() if entrant.is_released else ROOT
        self.job = replace(
            job,
            url=arena.through(link, url, stack),
            folder=str(self._folder),
            http=f"{LOOPBACK}:{stack.enter_context(reserved_port())}" if entrant.scraped else "",
            dedup_url=self._start_redis(stack) if entrant.redis else "",
            **entrant.job,
        )
        self._running = stack.enter_context(ExitStack())
        self._started: list[subprocess.Popen[bytes]] = []

    def _start_redis(self, stack: ExitStack) -> str:
        port = stack.enter_context(reserved_port())
        server: Any = RedisServer(port, self._folder)  # type: ignore[no-untyped-call]
        server.start()
        stack.callback(server.kill)
        return str(server.url)

    def _launch(self, *arguments: str) -> subprocess.Popen[bytes]:
        inherited = {key: text for key, text in os.environ.items() if "TWOPOOL_" not in key}
        path = os.pathsep.join(map(str, (self.source, ROOT)))
        own = {"PYTHONPATH": path, "SSL_CERT_FILE": str(self._arena.authority)}
        command = [sys.executable, "-m", "bench.contestants", self.entrant.module, *arguments]
        env = inherited | own | self.job.environment()
        with (self._folder / "output").open("ab") as output:
            process = process_group(
                command, env=env, cwd=self._folder, stdout=output, stderr=output
            )
            return self._running.enter_context(process)

    def failure(self, what: str) -> TrialError:
        output = (self._folder / "output").read_text(errors="replace")
        return TrialError(f"{what}\n{output[-2000:]}".strip())

    def capture(self, letter: Letter) -> list[Sample]:
        """Have the contestant's own client send one message a route, and take them back."""
        if self._launch("sample", json.dumps(astuple(letter))).wait(PATIENCE):
            raise self.failure("its client failed")
        take = self.client.take
        samples = [each for queue in self._queues() for each in iter(partial(take, queue), None)]
        if len(samples) != self.job.routes or any(b"x-death" in s.properties for s in samples):
            raise self.failure("its sample messages are not where they were sent")
        return samples

    def _queues(self) -> list[str]:
        listed = self._arena.node.api("GET", "queues", self._vhost)
        names = [queue["name"] for queue in listed if not queue["exclusive"]]
        return [name for name in names if not _BOOKKEEPING.search(name)]

    def fill(self, samples: list[Sample], count: int, customers: Sequence[int] = (0,)) -> None:
        self.client.fill(replayed(samples, count, customers))

    def stream(
        self,
        sample: Sample,
        seconds: float,
        customers: Sequence[int] = (0,),
        per_second: int = FRESH_PER_SECOND,
    ) -> list[int]:
        """Send timed messages at a steady rate, whatever becomes of them. Returns when."""
        begin, sent = time.monotonic(), []
        for number, message in enumerate(replayed([sample], int(seconds * per_second), customers)):
            time.sleep(max(0, begin + number / per_second - time.monotonic()))
            sent.append(time.monotonic_ns())
            self.client.publish(message.replace(SENT.encode(), b"%018d" % sent[-1]))
        return sent

    def count(self, role: str) -> int:
        """The ready messages in the queues whose names end so."""
        return sum(self.client.inspect(name)[0] for name in self._queues() if name.endswith(role))

    def copies(self) -> float:
        """How many messages a scraped twopool has published again, by its own metrics."""
        if not self.job.http:
            return 0
        with urlopen(f"http://{self.job.http}/metrics", timeout=5) as response:
            counts = _OUTCOME.findall(response.read().decode())
        return sum(float(count) for outcome, count in counts if outcome != "succeeded")

    def start_worker(self) -> None:
        self._started = [self._launch("work", pool) for pool in self.entrant.pools]
        if self.job.http:
            self._running.enter_context(_scraping(f"http://{self.job.http}/metrics"))

    def start_publisher(self) -> None:
        self._started = [self._launch("publish")]

    def start_flood(self, count: int, delay: float) -> None:
        """The contestant's own client schedules so many messages for the last route."""
        self._launch("flood", str(count), str(delay))

    def stop(self) -> None:
        """A kill, so that whatever was not acknowledged returns to its queue."""
        self._started = []
        self._running.close()

    def within(self, seconds: float, condition: Callable[[], object]) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if any(process.poll() is not None for process in self._started):
                raise self.failure("its process exited")
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def expect(self, what: str, condition: Callable[[], object]) -> None:
        if not self.within(PATIENCE, condition):
            raise self.failure(f"waited {PATIENCE} s for {what}")

    def await_consumer(self, sample: Sample) -> None:
        self.expect("a consumer", lambda: self.client.inspect(sample.queue)[1])

    def verify_empty(self) -> None:
        """Handled is not enough: every message must have been acknowledged too."""
        self.await_quiet()
        self.stop()
        for queue in self._queues():
            if left := self._count_once_released(queue):
                raise self.failure(f"it left {left} messages in {queue}")

    def await_quiet(self) -> None:
        self.within(LAST_ACK_SECONDS, self._has_gone_quiet)

    def _has_gone_quiet(self) -> bool:
        before = self.read()
        time.sleep(QUIET_SECONDS)
        return self.read().cpu - before.cpu < 0.015

    def _count_once_released(self, queue: str) -> int:
        self.expect("its consumers to go", lambda: not self.client.inspect(queue)[1])
        return self.client.inspect(queue)[0]

    @property
    def done(self) -> int:
        return self.probe.total(DONE)

    @property
    def failed(self) -> int:
        return self.probe.total(FAILED)

    def _processes(self) -> list[psutil.Process]:
        parents = [psutil.Process(process.pid) for process in self._started]
        return parents + [child for parent in parents for child in parent.children(recursive=True)]

    def read(self) -> Reading:
        now, done = time.monotonic(), self.done
        cpu = _cpu_seconds(self._processes()), _cpu_seconds(self._arena.processes)
        return Reading(now, done, *cpu)

    def megabytes(self) -> float:
        """Proportional set size. macOS has none, so there it is the pages that are not shared."""
        sizes = [process.memory_full_info() for process in self._processes()]
        return sum(getattr(size, "pss", size.uss) for size in sizes) / 1e6


@contextmanager
def _scraping(address: str) -> Iterator[None]:
    over, answers = threading.Event(), []

    def scrape() -> None:
        while not over.wait(SCRAPE_SECONDS):
            with suppress(OSError), urlopen(address, timeout=5) as response:  # not listening yet
                answers.append(len(response.read()))

    scraper = threading.Thread(target=scrape)
    scraper.start()
    try:
        yield
    finally:
        over.set()
        scraper.join()
    if not answers:
        raise TrialError("/metrics never answered")
