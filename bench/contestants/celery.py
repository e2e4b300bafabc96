"""`celery worker`: late acks, confirms, no results, gossip, mingle, events or logging. For instant
handlers, the solo pool on quorum queues. For those that take time or fail, gevent on classic
queues, as its delays are far slower on quorum ones. A timer wakes its loop every 10 ms, to send
waiting acks. `+two-queues` calls `retry(queue=...)`, and a second worker serves that queue.
`+prefork` is its default pool of processes, on quorum queues."""

import os
import ssl
import sys
from typing import Any

from celery import Celery, signals

from bench.job import Letter, Payload, payload
from bench.work import DownstreamError, handle, job, keep_publishing

SECOND = "second"

app = Celery(broker=job.url)
arguments = {"x-queue-type": "classic" if job.handler == "scripted" else "quorum"}
queues = {
    name: {"exchange": name, "routing_key": name, "queue_arguments": arguments}
    for name in [*job.route_names, SECOND]
}
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    broker_use_ssl=job.url.startswith("amqps")
    and {"cert_reqs": ssl.CERT_REQUIRED, "ca_certs": os.environ["SSL_CERT_FILE"]},
    task_queues=queues,
    task_default_queue=job.route_names[0],
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    task_ignore_result=True,
    worker_enable_remote_control=False,
    worker_disable_rate_limits=True,
)


@app.task(name="run", bind=True, max_retries=None)  # type: ignore[untyped-decorator]
def run(task: Any, data: Payload) -> None:
    try:
        handle(data)
    except DownstreamError as error:
        elsewhere = (
            {"queue": SECOND, "exchange": SECOND, "routing_key": SECOND} if job.two_queues else {}
        )
        raise task.retry(exc=error, countdown=job.delay, **elsewhere) from None


@signals.worker_ready.connect  # type: ignore[untyped-decorator]
def keep_awake(sender: Any, **_: object) -> None:
    """Its loop can fall asleep for seconds on acknowledgements that it has not sent."""
    sender.timer.call_repeatedly(0.01, sender.perform_pending_operations)


def work(pool: str) -> None:
    kind, slots = (
        ("gevent", job.slots_of(pool) or 100) if job.handler == "scripted" else ("solo", 1)
    )
    if job.prefork:
        kind, slots = "prefork", job.slots or 1
    options = [
        f"--pool={kind}",
        f"--concurrency={slots}",
        f"--prefetch-multiplier={(1000 if job.prefork else job.prefetch(pool)) // slots}",
        f"--queues={SECOND if pool == 'secondary' else ','.join(job.route_names)}",
        f"--hostname={pool}",
        "--without-gossip",
        "--without-mingle",
        "--without-heartbeat",
        "--loglevel=CRITICAL",
    ]
    # A new interpreter, because gevent must patch it before anything else is imported.
    os.execv(sys.executable, [sys.executable, "-m", "celery", "-A", __name__, "worker", *options])


def sample(letter: Letter) -> None:
    with app.connection_for_write() as connection:
        for queue in app.amqp.queues.values():
            queue(connection.default_channel).declare()
    for route in job.route_names:
        run.apply_async(
            [payload(job.size, letter.do)],
            queue=SECOND if job.two_queues and letter.lane != "fresh" else route,
            countdown=job.delay if letter.lane == "scheduled" else None,
            headers=job.extra_headers,
        )


def publish() -> None:
    with app.producer_or_acquire() as producer:
        keep_publishing(lambda data: run.apply_async([data], producer=producer))
