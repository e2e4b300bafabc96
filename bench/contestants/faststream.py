"""FastStream on uvloop: quorum queues, no logger, no dependency injection unless the body is typed,
an ack after the handler, confirms. It has no retries, so a failure is published to a TTL queue that
leads back to the same queue."""

import asyncio
from collections.abc import Awaitable
from contextlib import nullcontext

import uvloop
from faststream import AckPolicy
from faststream.rabbit import Channel, QueueType, RabbitBroker, RabbitQueue

from bench.contestants.recipe import queue_for, queues
from bench.job import Letter, Payload, payload
from bench.order import Order
from bench.work import DownstreamError, handle_async, job, keep_publishing_async

broker = RabbitBroker(
    job.url,
    logger=None,
    apply_types=job.handler == "typed",
    default_channel=Channel(on_return_raises=True),
)
headers = job.extra_headers


def send(queue: str, data: Payload) -> Awaitable[object]:
    return broker.publish(data, queue, headers=headers, persist=True)


def quorum_queue(route: str, name: str) -> RabbitQueue:
    arguments = queues(route)[name]
    return RabbitQueue(name, QueueType.QUORUM, durable=True, arguments=arguments)  # type: ignore[call-overload,no-any-return]


def subscribe(route: str) -> None:
    limit = asyncio.Semaphore(job.slots) if job.slots else nullcontext()

    async def untyped(data: Payload) -> None:
        try:
            async with limit:
                await handle_async(data)
        except DownstreamError:
            await send(queue_for(route, "scheduled"), data)

    async def typed(order: Order) -> None:
        await handle_async(vars(order))

    subscriber = broker.subscriber(
        quorum_queue(route, route),
        channel=Channel(prefetch_count=job.prefetch()),
        ack_policy=AckPolicy.NACK_ON_ERROR,
        no_reply=True,
    )
    subscriber(typed if job.handler == "typed" else untyped)


async def _work() -> None:
    for route in job.route_names:
        subscribe(route)
    await broker.start()
    await asyncio.Future()


async def _sample(letter: Letter) -> None:
    await broker.connect()
    for route in job.route_names:
        for name in queues(route):
            await broker.declare_queue(quorum_queue(route, name))
        await send(queue_for(route, letter.lane), payload(job.size, letter.do))
    await broker.stop()


async def _publish() -> None:
    await broker.connect()
    route = job.route_names[0]
    await keep_publishing_async(lambda data: send(route, data))


def work(pool: str) -> None:
    uvloop.run(_work())


def sample(letter: Letter) -> None:
    uvloop.run(_sample(letter))


def publish() -> None:
    uvloop.run(_publish())
