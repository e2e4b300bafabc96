"""`celery worker` on quorum queues: late acks, confirms, no results, gossip, mingle, events or
logging. The solo pool for instant handlers, prefork for slow ones, and gevent for 1,000 slots.
`+two-queues` calls `retry(queue=...)`, and a second worker serves that queue."""

import os
import ssl
import sys
from typing import Any

from celery import Celery
from kombu import Exchange, Queue
from kombu.transport import native_delayed_delivery as ladder

from bench.job import Letter, Payload, payload
from bench.work import DownstreamError, handle, job, keep_publishing

SECOND = "second"
MOST_PROCESSES = 32

app = Celery(broker=job.url)
exchange = Exchange("tasks", type="topic")  # what its delays in the broker need
queues = [
    Queue(name, exchange, routing_key=name, queue_arguments={"x-queue-type": "quorum"})
    for name in [*job.route_names, SECOND]
]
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
        elsewhere = {"queue": SECOND, "routing_key": SECOND} if job.two_queues else {}
        raise task.retry(exc=error, countdown=max(1, job.delay), **elsewhere) from None


def work(pool: str) -> None:
    slots = job.slots_of(pool) or 1
    kind = "solo" if slots == 1 else "prefork" if slots <= MOST_PROCESSES else "gevent"
    options = [
        f"--pool={kind}",
        f"--concurrency={slots}",
        f"--prefetch-multiplier={job.prefetch(pool) // slots}",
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
    scheduled = letter.lane == "scheduled"
    with app.connection_for_write() as connection:
        for queue in queues:
            queue(connection.default_channel).declare()
        if scheduled:
            ladder.declare_native_delayed_delivery_exchanges_and_queues(connection, "quorum")
    for route in job.route_names:
        run.apply_async(
            [payload(job.size, letter.do)],
            queue=SECOND if job.two_queues and letter.lane != "fresh" else route,
            countdown=job.delay if scheduled else None,
            headers=job.extra_headers,
        )


def publish() -> None:
    with app.producer_or_acquire() as producer:
        keep_publishing(lambda data: run.apply_async([data], producer=producer))
