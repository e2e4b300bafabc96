"""`Publisher`: every way to publish, for async and for blocking callers."""

import asyncio
import time
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Self, Unpack
from uuid import UUID

from twopool.broker.blocking_sender import BlockingSender
from twopool.broker.port import Broker, Sender
from twopool.broker.rabbit import Rabbit
from twopool.clock import Clock
from twopool.config import Settings, load_settings
from twopool.errors import seconds
from twopool.fleet.cancels import CancelWriter
from twopool.headers import QueueRole
from twopool.observe import tracing
from twopool.policy.volume import Volume
from twopool.publisher import stand_in
from twopool.publisher.blocking import BlockingSenders, finish
from twopool.publisher.bulk import AnySender, check_many, send_all
from twopool.publisher.cancel import REMEMBER, Cancel, MessageId, writer_for
from twopool.publisher.draft import Draft
from twopool.publisher.options import Options
from twopool.publisher.senders import Senders
from twopool.topology.names import Names

_MOST_DRAFTS = 4000
_RECURRING = {"group", "pool", "type", "content_type", "content_encoding"}  # options
_RECURRING_TYPES = {str, int, UUID}  # not float or bool: 1.0 and True would get the draft of 1
_UNTRACED: AbstractContextManager[None] = nullcontext()


class Publisher:
    """It connects when first used, and again whenever it must. `timeout` is each message's."""

    def __init__(self, namespace: str, url: str | None = None, *, timeout: float = 5) -> None:
        self._aim(namespace, url)
        self._timeout = seconds("timeout", timeout)
        self._senders = Senders()
        weakref.finalize(self, self._senders.abandon).atexit = False
        self._blocking = BlockingSenders()
        weakref.finalize(self, self._blocking.close)

    def _aim(self, namespace: str, url: str | None) -> None:
        self.settings: Settings = load_settings(url=url)
        self._rabbit = Rabbit(self.settings.urls)
        self._names = Names(namespace)
        self._drafts: dict[object, Draft] = {}
        self._volume = Volume()
        self._cancels: CancelWriter | None = None

    @property
    def broker(self) -> Broker:
        return stand_in.current.broker if stand_in.current else self._rabbit

    @property
    def clock(self) -> Clock:
        return stand_in.clock()

    async def publish(self, route: str, data: object, **options: Unpack[Options]) -> str:
        """Send bytes as they are, and anything else as JSON. Returns its id once confirmed.

        Raises `Unroutable`, `Unavailable` or `Rejected` if it was not published, and
        `OutcomeUnknown` if it may have been.
        """
        if not (draft := self._simple_draft(route, options)):
            return await self._publish(self._sender(), route, data, options)
        message_id, (exchange, key, properties, body) = draft.message(data)
        await self._senders.get(self._new_sender).send(exchange, key, properties, body)
        return message_id

    async def publish_many(
        self, route: str, items: Iterable[object], **options: Unpack[Options]
    ) -> int:
        """Returns how many, once all are confirmed. An error says how many were, in `published`."""
        return await self._publish_many(self._sender(), route, items, options)

    def publish_sync(self, route: str, data: object, **options: Unpack[Options]) -> str:
        """`publish` for blocking code. Safe in any thread or greenlet, and after a fork."""
        if stand_in.current:
            return finish(self._publish(self._sender(), route, data, options))
        if not (draft := self._simple_draft(route, options)):
            return finish(self._publish(self._blocking_sender(), route, data, options))
        message_id, message = draft.message(data)
        self._blocking.get(self._new_blocking_sender).send_and_wait(message)
        return message_id

    def publish_many_sync(
        self, route: str, items: Iterable[object], **options: Unpack[Options]
    ) -> int:
        sender = self._sender() if stand_in.current else self._blocking_sender()
        return finish(self._publish_many(sender, route, items, options))

    async def cancel(
        self, route: str, message_id: MessageId, *, remember: float | timedelta = REMEMBER
    ) -> None:
        """Stop the scheduled messages and retries that were sent with this id from running.

        It needs TWOPOOL_DEDUP_URL, and holds for those that fall due within `remember`.
        """
        cancel, writer = Cancel.of(route, message_id, remember), self._cancel_writer()
        await self._sender().require(self._names.queue(route, QueueRole.SECONDARY))
        if stand_in.current:
            cancel.store(writer, self.clock)
        else:
            await asyncio.sleep(await asyncio.to_thread(cancel.store, writer, self.clock))

    def cancel_sync(
        self, route: str, message_id: MessageId, *, remember: float | timedelta = REMEMBER
    ) -> None:
        """`cancel` for blocking code."""
        if stand_in.current:
            return finish(self.cancel(route, message_id, remember=remember))
        cancel, writer = Cancel.of(route, message_id, remember), self._cancel_writer()
        finish(self._blocking_sender().require(self._names.queue(route, QueueRole.SECONDARY)))
        return time.sleep(cancel.store(writer, self.clock))

    async def __aenter__(self) -> Self:
        self._senders.hold()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._senders.let_go()

    async def close(self) -> None:
        """Wait for what is in flight on this event loop, and close its connection."""
        await self._senders.close()

    async def _publish(self, sender: AnySender, route: str, data: object, options: Options) -> str:
        draft = self._new_draft(route, options)
        with self._span(sender, route, draft, options) as facts:
            if draft.is_scheduled:
                await sender.require(self._names.queue(route, QueueRole.SECONDARY))
            message_id, message = draft.message(data)
            if facts is not None:
                facts["messaging.message.id"] = message_id
            await sender.send(*message)
        return message_id

    async def _publish_many(
        self, sender: AnySender, route: str, items: Iterable[object], options: Options
    ) -> int:
        check_many(items, options)
        draft = self._new_draft(route, options)
        with self._span(sender, route, draft, options) as facts:
            if draft.is_scheduled:
                await sender.require(self._names.queue(route, QueueRole.SECONDARY))
            count = await send_all(sender, draft.messages(items))
            if facts is not None:
                facts["messaging.batch.message_count"] = count
        return count

    def _new_draft(self, route: str, options: Options) -> Draft:
        return Draft(self._names, route, options, self.clock, self._volume)

    def _simple_draft(self, route: str, options: Options) -> Draft | None:
        """For a call that has only to send its message. Those with the same options share one."""
        if stand_in.current or tracing.is_on() or "delay" in options or "at" in options:
            return None
        if type(route) is not str or (options and not _are_recurring(options)):
            return self._new_draft(route, options)
        name = (route, *options.items()) if options else route
        if (draft := self._drafts.get(name)) is None:
            if len(self._drafts) >= _MOST_DRAFTS:
                self._drafts.clear()
            draft = self._drafts[name] = self._new_draft(route, options)
        return draft

    def _span(
        self, sender: AnySender, route: str, draft: Draft, options: Options
    ) -> AbstractContextManager[dict[str, str | int] | None]:
        if not tracing.is_on():
            return _UNTRACED
        from twopool.publisher import traced

        return traced.sending(route, draft, options, sender, self._rabbit.urls[0])

    def _cancel_writer(self) -> CancelWriter:
        if stand_in.current and stand_in.current.cancels:
            return stand_in.current.cancels
        self._cancels = self._cancels or writer_for(self.settings, self._names.namespace)
        return self._cancels

    def _sender(self) -> AnySender:
        if stand_in.current:
            return stand_in.current.broker.sender("publisher")
        return self._senders.get(self._new_sender)

    def _new_sender(self) -> Sender:
        return self._rabbit.sender("publisher", self._timeout)

    def _blocking_sender(self) -> BlockingSender:
        return self._blocking.get(self._new_blocking_sender)

    def _new_blocking_sender(self) -> BlockingSender:
        return BlockingSender(self._rabbit.urls, "publisher", self._timeout)


def _are_recurring(options: Options) -> bool:
    types = map(type, options.values())
    return _RECURRING.issuperset(options) and _RECURRING_TYPES.issuperset(types)
