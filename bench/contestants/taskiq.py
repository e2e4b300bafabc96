"""`taskiq worker` on uvloop with taskiq-aio-pika: one process, quorum queues, an ack after the
handler, confirms, no results, parsing or logging. `SmartRetryMiddleware` sends a failure through
its delay queue, back to the same queue. Headers travel as labels."""

import logging

import uvloop
from taskiq import SmartRetryMiddleware
from taskiq.cli.worker.args import WorkerArgs
from taskiq.cli.worker.run import run_worker
from taskiq_aio_pika import AioPikaBroker, Queue

from bench.job import Letter, Payload, payload
from bench.work import handle_async, job, keep_publishing_async

broker = AioPikaBroker(
    job.url,
    qos=job.prefetch(),
    task_queues=[Queue(name=route) for route in job.route_names],
    delay_queue=Queue(name="wait"),
).with_middlewares(
    SmartRetryMiddleware(
        default_retry_count=1000, default_retry_label=True, default_delay=job.delay
    )
)


@broker.task("run")
async def run(data: Payload) -> None:
    await handle_async(data)


async def _sample(letter: Letter) -> None:
    await broker.startup()
    labels = job.extra_headers | ({"delay": job.delay} if letter.lane == "scheduled" else {})
    for route in job.route_names:
        routing = {"queue_name": route} if job.routes > 1 else {}
        await run.kicker().with_labels(**labels, **routing).kiq(payload(job.size, letter.do))
    await broker.shutdown()


async def _publish() -> None:
    await broker.startup()
    await keep_publishing_async(run.kiq)


def work(pool: str) -> None:
    logging.disable()
    options = [
        "--workers=1",
        "--no-parse",
        "--ack-type=when_executed",
        f"--max-async-tasks={job.slots or job.prefetch()}",
        f"--max-prefetch={job.prefetch()}",
    ]
    run_worker(WorkerArgs.from_cli([f"{__name__}:broker", *options]))


def sample(letter: Letter) -> None:
    uvloop.run(_sample(letter))


def publish() -> None:
    uvloop.run(_publish())
