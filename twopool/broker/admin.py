"""The requests that take topology away. Only operators' commands make them, never a worker."""

from twopool.broker.port import Binding
from twopool.broker.session import RabbitSession
from twopool.errors import Rejected


async def unbind(session: RabbitSession, binding: Binding) -> None:
    async with session.channel() as channel:
        await channel.queue_unbind(
            binding.queue, binding.exchange, binding.key, arguments=dict(binding.arguments)
        )


async def delete_queue(session: RabbitSession, name: str) -> None:
    """With all that it holds: a quorum queue has no "only if empty"."""
    async with session.channel() as channel:
        await channel.queue_delete(name)


async def delete_exchange(session: RabbitSession, name: str) -> None:
    async with session.channel() as channel:
        await channel.exchange_delete(name)


async def hold_lock(session: RabbitSession, name: str) -> None:
    """Own an exclusive queue until this connection ends. `Rejected` 405 if another one does."""
    if await session.try_lock(name) is None:
        raise Rejected(f"another connection holds {name}", 405)
