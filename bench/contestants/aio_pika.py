"""Plain aio-pika on uvloop: quorum queues, a channel a queue, `json.loads`, an ack after the
handler, confirms. A failure is published to a TTL queue that leads back to the same queue. With
`+reject` the broker dead-letters it there instead, which is cheaper but can carry no error or
backoff. With `+two-queues` it leads to a second queue, with a connection and slots of its own."""

import asyncio
import json
from collections.abc import Awaitable
from contextlib import nullcontext

import uvloop
from aio_pika import DeliveryMode, Message, connect
from aio_pika.abc import AbstractChannel, AbstractConnection, AbstractIncomingMessage

from bench.contestants.recipe import queue_for, queues
from bench.job import Letter, encode, payload
from bench.work import DownstreamError, handle_async, job, keep_publishing_async


def send(channel: AbstractChannel, queue: str, body: bytes) -> Awaitable[object]:
    message = Message(body, headers=job.extra_headers, delivery_mode=DeliveryMode.PERSISTENT)
    return channel.default_exchange.publish(message, queue)


async def consume(
    inbox: AbstractConnection, outbox: AbstractChannel, route: str, pool: str
) -> None:
    slots = job.slots_of(pool)
    limit = asyncio.Semaphore(slots) if slots else nullcontext()

    async def on_message(message: AbstractIncomingMessage) -> None:
        try:
            async with limit:
                await handle_async(json.loads(message.body))
        except DownstreamError:
            if job.reject:
                await message.reject()
                return
            await send(outbox, queue_for(route, "scheduled"), message.body)
        await message.ack()

    channel = await inbox.channel()
    await channel.set_qos(prefetch_count=job.prefetch(pool))
    queue = await channel.get_queue(queue_for(route, "retried" if pool == "secondary" else "fresh"))
    await queue.consume(on_message)


async def _work() -> None:
    outbox = await (await connect(job.url)).channel(on_return_raises=True)
    pools = ["primary", "secondary"] if job.two_queues else ["primary"]
    inboxes = {pool: await connect(job.url) for pool in pools}
    for pool, inbox in inboxes.items():
        await asyncio.gather(*(consume(inbox, outbox, route, pool) for route in job.route_names))
    await asyncio.Future()


async def declare(channel: AbstractChannel) -> None:
    for route in job.route_names:
        for name, arguments in queues(route).items():
            await channel.declare_queue(name, durable=True, arguments=arguments)


async def _sample(letter: Letter) -> None:
    async with await connect(job.url) as connection:
        channel = await connection.channel()
        await declare(channel)
        for route in job.route_names:
            await send(channel, queue_for(route, letter.lane), encode(payload(job.size, letter.do)))


async def _publish() -> None:
    channel = await (await connect(job.url)).channel(on_return_raises=True)
    route = job.route_names[0]
    await keep_publishing_async(lambda data: send(channel, route, encode(data)))


def work(pool: str) -> None:
    uvloop.run(_work())


def sample(letter: Letter) -> None:
    uvloop.run(_sample(letter))


def publish() -> None:
    uvloop.run(_publish())
