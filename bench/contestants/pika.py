"""pika's `BlockingConnection`, with no framework: a quorum queue, `json.loads`, an ack after the
handler. `+batched` sends one ack for 200 messages. It publishes on `SelectConnection`, with 250
confirms awaited at a time, or in `publish-sync` with `confirm_delivery`."""

import json
from typing import Any

import pika

from bench.job import Letter, encode, payload
from bench.probe import DONE
from bench.work import IN_FLIGHT, handle, job, keep_publishing, probe

QUEUE = job.route_names[0]
LAST_ACK_SECONDS = 0.05
PERSISTENT = pika.BasicProperties(delivery_mode=2)

address = pika.URLParameters(job.url)


def work(pool: str) -> None:
    connection = pika.BlockingConnection(address)
    channel = connection.channel()
    handled = acknowledged = 0

    def acknowledge() -> None:
        nonlocal acknowledged
        if handled > acknowledged:
            channel.basic_ack(handled, multiple=job.ack_every > 1)
            acknowledged = handled

    def on_message(_: object, method: Any, properties: object, body: bytes) -> None:
        nonlocal handled
        handle(json.loads(body))
        handled = method.delivery_tag
        if handled - acknowledged >= job.ack_every:
            acknowledge()

    def acknowledge_the_rest() -> None:
        acknowledge()
        connection.call_later(LAST_ACK_SECONDS, acknowledge_the_rest)

    channel.basic_qos(prefetch_count=job.prefetch())
    channel.basic_consume(QUEUE, on_message)
    acknowledge_the_rest()
    channel.start_consuming()


def _confirming() -> Any:
    channel = pika.BlockingConnection(address).channel()
    channel.confirm_delivery()
    return channel


def sample(letter: Letter) -> None:
    channel = _confirming()
    channel.queue_declare(QUEUE, durable=True, arguments={"x-queue-type": "quorum"})
    channel.basic_publish("", QUEUE, encode(payload(job.size, letter.do)), PERSISTENT)


def _keep_in_flight(channel: Any) -> None:
    data, sent, unconfirmed = payload(job.size), 0, set[int]()

    def top_up(_: object = None) -> None:
        nonlocal sent
        while len(unconfirmed) < IN_FLIGHT:
            channel.basic_publish("", QUEUE, encode(data), PERSISTENT, mandatory=True)
            unconfirmed.add(sent := sent + 1)

    def on_confirm(reply: Any) -> None:
        if not isinstance(reply.method, pika.spec.Basic.Ack):
            raise ConnectionError("the broker refused a message")
        last = reply.method.delivery_tag
        tags = [tag for tag in unconfirmed if tag <= last] if reply.method.multiple else [last]
        unconfirmed.difference_update(tags)
        probe.cells[DONE] += len(tags)
        top_up()

    channel.confirm_delivery(on_confirm, top_up)


def publish() -> None:
    if job.publisher == "sync":
        send = _confirming().basic_publish
        keep_publishing(lambda data: send("", QUEUE, encode(data), PERSISTENT, mandatory=True))
    opened = pika.SelectConnection(address, lambda it: it.channel(on_open_callback=_keep_in_flight))
    opened.ioloop.start()
