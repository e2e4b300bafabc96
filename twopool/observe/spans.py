"""OpenTelemetry spans, by its conventions for RabbitMQ.

Retries keep a message's headers, so every run finds the same parent.
"""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from yarl import URL

from twopool.errors import Retry
from twopool.handler import finish
from twopool.headers import QueueRole
from twopool.message import Message
from twopool.observe.tracing import TIMED_OUT, Call

Attributes = dict[str, str | int]

DESTINATION = "messaging.destination.name"
ROUTING_KEY = "messaging.rabbitmq.destination.routing_key"
MESSAGE_ID = "messaging.message.id"
CORRELATION_ID = "messaging.message.conversation_id"
COUNT = "messaging.batch.message_count"

_tracer = trace.get_tracer("twopool")
_running: dict[Span, tuple[str, float]] = {}  # the route of each run, and when it began


@contextmanager
def sending(route: str, exchange: str, key: str, url: URL, more: Attributes) -> Iterator[Span]:
    to = {DESTINATION: f"{exchange}:{key}", ROUTING_KEY: key}
    facts = _operation("send", route) | to | server(url) | _readable(more)
    with _current(f"send {to[DESTINATION]}", None, SpanKind.PRODUCER, facts) as span:
        yield span


def carrier() -> Mapping[str, str]:
    """The headers that carry the current trace on."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


def server(url: URL) -> Attributes:
    port = url.port or (5671 if url.scheme == "amqps" else 5672)
    return {"server.address": url.host or "", "server.port": port}


class Processing:
    """Makes the spans of one pool's runs."""

    def __init__(
        self, route: str, pool: QueueRole, namespace: str, queue: str, urls: Sequence[URL]
    ) -> None:
        self._route = route
        self._namespace = namespace
        self._queue = queue
        self._facts = _operation("process", route) | {"twopool.pool": pool.value}
        if len(urls) == 1:  # a run does not know which node of several it came from
            self._facts |= server(urls[0])

    def around(self, call: Call) -> Call:
        async def traced(given: Message[Any] | list[Message[Any]]) -> None:
            messages = list(given) if isinstance(given, list) else [given]
            name, facts = self._destination(messages)
            if isinstance(given, list):
                parent, links = context.Context(), self._links(given)
                facts[COUNT] = len(given)
            else:
                parent, links, facts = _origin(given), [], facts | _identity(given)
            with _current(name, parent, SpanKind.CONSUMER, self._facts | facts, links) as span:
                _running[span] = self._route, time.monotonic()
                try:
                    await finish(await call(given))
                finally:
                    _running.pop(span, None)
                _record(span, next((m.failure for m in messages if m.failure is not None), None))

        return traced

    def _destination(self, messages: list[Message[Any]]) -> tuple[str, Attributes]:
        """The span's name, and the exchange and key as far as these messages share them."""
        exchanges, keys = {m.exchange for m in messages}, {m.routing_key for m in messages}
        exchange, key = (_text(each.pop()) if len(each) == 1 else "" for each in (exchanges, keys))
        name = self._join(exchange, key)
        facts: Attributes = {DESTINATION: name, ROUTING_KEY: key} if key else {DESTINATION: name}
        if key and exchange not in (self._namespace, ""):  # a topic's keys may hold ids
            name = facts["messaging.destination.template"] = self._join(exchange, "{routing_key}")
        return f"process {name}", facts

    def _join(self, exchange: str, key: str) -> str:
        return ":".join(filter(None, [exchange, key, self._queue if self._queue != key else ""]))

    def _links(self, batch: list[Message[Any]]) -> list[Link]:
        sent = [(trace.get_current_span(_origin(each)).get_span_context(), each) for each in batch]
        return [
            Link(origin, self._destination([message])[1] | _identity(message))
            for origin, message in sent
            if origin.is_valid
        ]


def end_running(timeouts: Mapping[str, float]) -> None:
    """End the spans of all runs, because their process is about to be killed."""
    for span, (route, began) in list(_running.items()):
        is_overdue = time.monotonic() - began >= timeouts[route] - 0.05
        error = TimeoutError("the run timed out") if is_overdue else InterruptedError("cut short")
        _record(span, error)
        span.end()


@contextmanager
def _current(
    name: str,
    parent: context.Context | None,
    kind: SpanKind,
    facts: Attributes,
    links: Sequence[Link] = (),
) -> Iterator[Span]:
    span = _tracer.start_span(name, parent, kind, facts, links)
    token = context.attach(trace.set_span_in_context(span, parent))
    try:
        yield span
    except BaseException as error:
        _record(span, error)
        raise
    finally:
        context.detach(token)
        span.end()


def _operation(operation: str, route: str) -> Attributes:
    return {
        "messaging.system": "rabbitmq",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "twopool.route": route,
    }


def _identity(message: Message[Any]) -> Attributes:
    facts = {
        "twopool.attempt": message.attempt,
        "twopool.group": message.group,
        MESSAGE_ID: message.message_id,
        CORRELATION_ID: message.properties.get("correlation_id"),
        "messaging.rabbitmq.message.delivery_tag": message._delivery.tag,
    }
    return _readable({name: value for name, value in facts.items() if value})


def _readable(facts: Attributes) -> Attributes:
    return {name: _text(v) if isinstance(v, str) else v for name, v in facts.items()}


def _text(value: str) -> str:
    """Other producers send any bytes as text, and exporters refuse what is not UTF-8."""
    return value.encode(errors="backslashreplace").decode()


def _origin(message: Message[Any]) -> context.Context:
    texts = {name: value for name, value in message.headers.items() if isinstance(value, str)}
    return propagate.extract(texts, context.Context())


def _record(span: Span, error: BaseException | None) -> None:
    if isinstance(error, asyncio.CancelledError) and error.args == (TIMED_OUT,):
        error = TimeoutError("the run timed out").with_traceback(error.__traceback__)
    if isinstance(error, Retry):
        span.add_event("retry")
    elif error is not None:
        span.record_exception(error)
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(StatusCode.ERROR)
