"""From a run's plain data to the argument of the user's function, and from its end to a report."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from twopool.bodies.decode import decode_json
from twopool.errors import InvalidBody, Park, Retry, leaves, unwrap_group
from twopool.executors.packing import Packed, Work, unpack_envelope
from twopool.headers import QueueRole
from twopool.log_limit import LogLimit, kind_of
from twopool.message import Message, PoolContext, about, decodes, is_typed
from twopool.policy.keys import KeyReader
from twopool.policy.retry import Failure

log = logging.getLogger("twopool.worker")

_VERDICTS = (Retry, Park, InvalidBody)

Messages = list[Message[Any]]
AsyncFunction = Callable[[Any], Awaitable[object]]


class Unpacker:
    """Makes one pool's messages, and keeps the bodies that were validated to read a key."""

    def __init__(self, context: PoolContext) -> None:
        self.validated: dict[int, Any] = {}
        self.is_typed = context.decode is not decode_json
        self._context = context

    def message(self, packed: Packed) -> Message[Any]:
        delivery, extras = packed.delivery, packed.extras
        if extras is None:
            return Message(delivery, None, self._context)
        envelope = None if extras.opened is None else unpack_envelope(extras.opened, delivery)
        message: Message[Any] = Message(delivery, envelope, self._context)
        message.copies = extras.copies
        if extras.group is not None:
            message._group = extras.group.decode("utf-8", "surrogatepass")
        if extras.token is not None:
            message._data = self.validated.pop(extras.token, ...)
        return message

    def messages(self, work: Work) -> Messages:
        messages = [self.message(work)]
        if work.others:
            messages += map(self.message, work.others)
        return messages


class Call:
    """How one pool calls its handler. Failures are logged here, where their tracebacks are."""

    def __init__(self, route: str, pool: QueueRole, unpack: Unpacker, batch: bool) -> None:
        self.unpack = unpack
        self.is_simple = not batch  # whether a run that raises and fails nothing has no report
        self.is_direct = not (batch or unpack.is_typed)  # whether its one message is the argument
        self._route = route
        self._batch = batch
        self._validates = unpack.is_typed
        self._extra = {"route": route, "pool": pool.value}
        self._errors = LogLimit(log, f"{route} failed", self._extra)

    def argument(self, messages: Messages) -> Any:
        """None if no body is valid, and so nothing is to be called."""
        if self._batch:
            return list(filter(decodes, messages) if self._validates else messages) or None
        return None if self._validates and not decodes(messages[0]) else messages[0]

    def report(
        self, work: Work, messages: Messages, error: BaseException | None, is_void: bool
    ) -> Any:
        """The failure of each message that has one, by index. A cancelled run `is_void`."""
        if is_void:
            drop_tracebacks(error)
            return None
        errors = {i: each.failure for i, each in enumerate(messages) if each.failure is not None}
        failures = {i: tuple(Failure.of(each)) for i, each in errors.items()} if errors else {}
        if error is not None and (company := len(messages) - len(errors)):
            error = unwrap_group(error)
            shared = tuple(Failure.of(error, company))
            for index in range(len(messages)):
                if index not in errors:
                    errors[index], failures[index] = error, shared
        for index, each in errors.items():
            self._log(messages[index], each, failures[index][0])
        for each in errors.values():
            drop_tracebacks(each)
        return failures or None

    def close(self) -> None:
        self._errors.flush()

    def _log(self, message: Message[Any], error: BaseException, text: object) -> None:
        try:
            if not isinstance(error, _VERDICTS) and self._errors.is_news(kind_of(error)):
                log.error("%s failed", self._route, exc_info=error, extra=self._about(message))
            elif log.isEnabledFor(logging.DEBUG):
                log.debug("%s raised %r", self._route, text, extra=self._about(message))
        except Exception:  # the user's log filters may raise
            pass

    def _about(self, message: Message[Any]) -> dict[str, object]:
        return {**self._extra, **about(message)}


class KeyCall(Call):
    """Reads a key that needs a key function or a validator. Its report is the key, if any."""

    def __init__(self, route: str, pool: QueueRole, unpack: Unpacker, read: KeyReader) -> None:
        super().__init__(route, pool, unpack, batch=False)
        self.is_simple = False
        self._validated = unpack.validated
        self._read = read
        self._keys: dict[Message[Any], bytes | None] = {}

    async def read_key(self, message: Message[Any]) -> None:
        self._keys[message] = self._read(message)

    def argument(self, messages: Messages) -> Any:
        return messages[0]

    def report(
        self, work: Work, messages: Messages, error: BaseException | None, is_void: bool
    ) -> Any:
        (message,) = messages
        key = self._keys.pop(message, None)
        if (failures := super().report(work, messages, error, is_void)) or is_void:
            return failures
        token = None if work.extras is None else work.extras.token
        if token is not None and is_typed(message) and message._data is not ...:
            self._validated[token] = message._data
        return key


def drop_tracebacks(error: BaseException | None) -> None:
    """They often lead back to the error, and such a cycle keeps every local variable alive."""
    pending: list[BaseException | None]
    pending = [error, *leaves(error)] if isinstance(error, BaseExceptionGroup) else [error]
    while pending:
        if (each := pending.pop()) is not None and each.__traceback__ is not None:
            BaseException.with_traceback(each, None)
            pending += (each.__cause__, each.__context__)
