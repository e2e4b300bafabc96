"""OpenTelemetry spans. Retries keep a message's headers, so every run finds the same parent."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from twopool.errors import Retry
from twopool.headers import QueueRole
from twopool.message import Message

_tracer = trace.get_tracer("twopool")


@contextmanager
def publishing(route: str) -> Iterator[Mapping[str, str]]:
    facts = _facts("send", route)
    with _tracer.start_as_current_span(f"send {route}", kind=SpanKind.PRODUCER, attributes=facts):
        headers: dict[str, str] = {}
        propagate.inject(headers)
        yield headers


def handling(
    call: Callable[[Any], Awaitable[object]], route: str, pool: QueueRole
) -> Callable[[Any], Awaitable[object]]:
    name, facts = f"process {route}", _facts("process", route) | {"twopool.pool": pool.value}

    async def traced(given: Message[Any] | list[Message[Any]]) -> None:
        if isinstance(given, list):
            messages, parent, links = list(given), context.Context(), _links(given)
            own: dict[str, str | int] = {"messaging.batch.message_count": len(given)}
        else:
            messages, parent, links, own = [given], _origin(given), [], _identity(given)
        span = _tracer.start_span(name, parent, SpanKind.CONSUMER, {**facts, **own}, links)
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            await call(given)
        except BaseException as error:
            _record(span, error)
            raise
        else:
            _record(span, next((m.failure for m in messages if m.failure is not None), None))
        finally:
            context.detach(token)
            span.end()

    return traced


def _facts(operation: str, route: str) -> dict[str, str]:
    return {
        "messaging.system": "rabbitmq",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": route,
    }


def _identity(message: Message[Any]) -> dict[str, str | int]:
    identity: dict[str, str | int] = {"twopool.attempt": message.attempt}
    if (known := message.message_id) and known.isprintable():  # exporters refuse other bytes
        identity["messaging.message.id"] = known
    return identity


def _origin(message: Message[Any]) -> context.Context:
    texts = {name: value for name, value in message.headers.items() if isinstance(value, str)}
    return propagate.extract(texts, context.Context())


def _links(batch: list[Message[Any]]) -> list[Link]:
    sent = [(trace.get_current_span(_origin(each)).get_span_context(), each) for each in batch]
    return [Link(origin, _identity(message)) for origin, message in sent if origin.is_valid]


def _record(span: Span, error: BaseException | None) -> None:
    if isinstance(error, Retry):
        span.add_event("retry")
    elif error is not None:
        span.record_exception(error)
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(StatusCode.ERROR)
