"""py-amqp, the client under Celery, with no framework: a quorum queue, `json.loads`, an ack after
the handler. It publishes with `confirm_publish`, which waits for each confirm."""

import json
from typing import Any

import amqp
from yarl import URL

from bench.job import Letter, Payload, encode, payload
from bench.work import handle, job, keep_publishing

QUEUE = job.route_names[0]

url = URL(job.url)
connection = amqp.Connection(
    f"{url.host}:{url.port}", url.user, url.password, virtual_host=url.name, confirm_publish=True
)
connection.connect()
channel = connection.channel()


def send(data: Payload) -> None:
    channel.basic_publish(amqp.Message(encode(data), delivery_mode=2), "", QUEUE, mandatory=True)


def work(pool: str) -> None:
    def on_message(message: Any) -> None:
        handle(json.loads(message.body))
        channel.basic_ack(message.delivery_tag)

    channel.basic_qos(0, job.prefetch(), False)
    channel.basic_consume(QUEUE, callback=on_message)
    while True:
        connection.drain_events()


def sample(letter: Letter) -> None:
    arguments = {"x-queue-type": "quorum"}
    channel.queue_declare(QUEUE, durable=True, auto_delete=False, arguments=arguments)
    send(payload(job.size, letter.do))


def publish() -> None:
    keep_publishing(send)
