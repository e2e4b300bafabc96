"""Sets the stage: a broker, a provider and a real `twopool run`, all gone again at the end."""

import asyncio
import logging
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import aio_pika
import click
from aio_pika.abc import AbstractChannel
from rich.console import Console
from rich.live import Live

from scripts.outage.ledger import Ledger
from scripts.outage.provider import Provider, running_provider
from scripts.outage.screen import Dashboard, Transcript, summary
from scripts.outage.story import ROUTE, Story
from twopool import Publisher
from twopool.config import Route
from twopool.devbroker.node import Node, throwaway_node
from twopool.devbroker.processes import reserved_port, scratch_folder
from twopool.errors import TwopoolError
from twopool.headers import QueueRole
from twopool.process_group import process_group
from twopool.topology.names import Names
from twopool.topology.plan import further_queues

TOPOLOGY = Path(__file__).parents[2] / "topology" / "notifications"
TWOPOOL = str(Path(sys.executable).with_name("twopool"))
NAMES = Names("notifications")
OVERFLOW = further_queues(ROUTE, Route(group={}))
LEVELS_IN_USE = 7  # of the delay ladder: no delay here reaches 16 s
FRAME_SECONDS = 0.25

console = Console(highlight=False)


class Worker:
    """The worked topology's worker. Only its longest retry delay is cut, to suit a short show."""

    def __init__(self, node: Node, provider: Provider, stack: ExitStack) -> None:
        folder = stack.enter_context(scratch_folder())  # which has no `.env`
        env = {name: text for name, text in os.environ.items() if not name.startswith("TWOPOOL_")}
        env |= {
            "TWOPOOL_URL": node.url,
            "TWOPOOL_MANAGEMENT_URL": node.management_url,
            "TWOPOOL_CONFIG": str(TOPOLOGY / "twopool.toml"),
            "TWOPOOL_ROUTES__SEND__RETRY__LONGEST": "2s",
            "PROVIDER_URL": provider.url,
            "PYTHONPATH": str(TOPOLOGY),
        }
        self.where = {"env": env, "cwd": folder}
        console.print("\n$ twopool declare", style="bold")
        if subprocess.run([TWOPOOL, "declare"], **self.where).returncode:
            raise TwopoolError("the topology could not be declared")
        console.print("\n$ twopool run handlers:app", style="bold")
        self._log = folder / "worker.log"
        with self._log.open("wb") as log:
            command = [TWOPOOL, "run", "handlers:app"]
            process = process_group(command, stdout=log, stderr=log, **self.where)
            self._process = stack.enter_context(process)

    def check(self) -> None:
        if self._process.poll() is not None:
            raise TwopoolError(f"the worker stopped:\n{self._log.read_text()[-2000:]}")

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()


async def count_queues(channel: AbstractChannel, ledger: Ledger) -> None:
    async def depth(name: str) -> int:
        queue = await channel.declare_queue(name, passive=True)
        return queue.declaration_result.message_count or 0

    for role in QueueRole:
        ledger.depths[role] = await depth(NAMES.queue(ROUTE, role))
    levels = [await depth(q) for q, level in NAMES.ladder_queues.items() if level < LEVELS_IN_USE]
    ledger.depths["ladder"] = sum(levels)
    ledger.depths["overflow"] = 0
    for name, pool in OVERFLOW:
        place = "overflow" if pool is QueueRole.PRIMARY else pool
        ledger.depths[place] += await depth(NAMES.queue(name, pool))


async def await_worker(channel: AbstractChannel, worker: Worker) -> None:
    primary = NAMES.queue(ROUTE, QueueRole.PRIMARY)
    while not (
        await channel.declare_queue(primary, passive=True)
    ).declaration_result.consumer_count:
        worker.check()
        await asyncio.sleep(0.05)


async def perform(
    url: str, provider: Provider, worker: Worker, screen: Dashboard | Transcript, outage: float
) -> Ledger:
    ledger = Ledger()
    async with (
        await aio_pika.connect(url) as connection,
        Publisher(NAMES.namespace, url=url) as out,
    ):
        channel = await connection.channel()
        await await_worker(channel, worker)
        story, began = Story(out, provider, ledger), time.monotonic()
        playing = asyncio.create_task(story.play(outage))
        while not playing.done():
            await asyncio.wait([playing], timeout=FRAME_SECONDS)
            worker.check()
            await count_queues(channel, ledger)
            ledger.catch_up(provider.calls)
            screen.show(time.monotonic() - began, story, ledger)
        await playing
        await asyncio.to_thread(worker.stop)  # whatever it still held is now back in the queues
        await count_queues(channel, ledger)
        ledger.catch_up(provider.calls)
    return ledger


async def repeat(url: str, provider: Provider, worker: Worker, outage: float) -> None:
    """The same story again and again. Nothing is counted, since a visitor may purge or replay."""
    async with Publisher(NAMES.namespace, url=url) as out:
        while True:
            provider.calls.clear()
            story, told = Story(out, provider, ledger := Ledger()), ""
            playing = asyncio.create_task(story.play(outage))
            while not playing.done():
                if story.chapter != told:
                    console.out(told := story.chapter)
                await asyncio.wait([playing], timeout=FRAME_SECONDS)
                worker.check()
                ledger.catch_up(provider.calls)
            await playing


def open_console(worker: Worker, stack: ExitStack) -> None:
    port = stack.enter_context(reserved_port())
    console.print(f"\n$ twopool console --http {port}", style="bold")
    command = [TWOPOOL, "console", "--http", str(port)]
    process = stack.enter_context(process_group(command, stdout=subprocess.PIPE, **worker.where))
    if not (address := process.stdout.readline().decode()):
        raise TwopoolError("the console did not start")
    console.out(f"{address}The outage comes and goes until you press Ctrl-C.\n")


@click.command()
@click.option("--outage", type=click.FloatRange(1, 30), help="Seconds; 14, or 30 with --console.")
@click.option("--console", "in_browser", is_flag=True, help="Watch in a browser, until Ctrl-C.")
def main(outage: float | None, in_browser: bool) -> None:
    """Break a worker's e-mail provider, and watch login codes pass the backlog of receipts."""
    logging.getLogger("aiormq").setLevel(logging.CRITICAL)  # it complains of Ctrl-C
    with ExitStack() as stack:
        console.print("Starting a private RabbitMQ...")
        node = stack.enter_context(throwaway_node())
        provider = stack.enter_context(running_provider())
        worker = Worker(node, provider, stack)
        if in_browser:
            open_console(worker, stack)
            with suppress(KeyboardInterrupt):
                asyncio.run(repeat(node.url, provider, worker, outage or 30))
            return
        screen: Dashboard | Transcript = Transcript(console)
        if console.is_interactive:
            screen = Dashboard(stack.enter_context(Live(console=console, auto_refresh=False)))
        ledger = asyncio.run(perform(node.url, provider, worker, screen, outage or 14))
    console.print(summary(ledger))
    sys.exit(not ledger.balanced)


try:
    main(prog_name="scripts/demo")
except TwopoolError as error:
    sys.exit(f"Error: {error}")
