import asyncio

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from tests.support import odd_properties, soon
from tests.support.embedded import QUICK, running, shop
from twopool import Retry
from twopool.headers import QueueRole
from twopool.observe import spans, tracing

pytestmark = pytest.mark.usefixtures("url")

FOREIGN = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
def finished(monkeypatch):
    """The finished spans of one kind. A global provider could never be unset again."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    monkeypatch.setattr(spans, "_tracer", provider.get_tracer("twopool"))
    return lambda kind: [span for span in exporter.get_finished_spans() if span.kind is kind]


async def test_one_trace_runs_from_the_caller_through_each_retry(finished, client):
    app, current = shop(emails={"retry": QUICK}), []

    @app.handler("emails")
    def send(message):
        current.append(trace.get_current_span().get_span_context())
        raise Retry if message.attempt == 1 else ValueError("down")

    async with running(app):
        with trace.get_tracer_provider().get_tracer("web").start_as_current_span("POST") as request:
            await asyncio.to_thread(app.publish_sync, "emails", 1, message_id="m1")
        (parked,) = await soon(lambda: client.take("shop.emails.parked"))

    (sent,), runs = finished(SpanKind.PRODUCER), finished(SpanKind.CONSUMER)
    assert sent.parent == request.get_span_context()
    assert [run.context for run in runs] == current
    assert {(run.context.trace_id, run.parent.span_id) for run in runs} == {
        (sent.context.trace_id, sent.context.span_id)
    }
    facts = [(run.attributes["twopool.attempt"], run.status.status_code) for run in runs]
    assert facts == [(1, StatusCode.UNSET), (2, StatusCode.ERROR), (3, StatusCode.ERROR)]
    assert f"{sent.context.span_id:016x}" in parked.header("traceparent")


async def test_a_batch_links_to_the_trace_of_each_message(finished):
    app = shop(prices={"buffer": {"size": 3, "max_wait": "1m"}})
    app.batch("prices")(lambda batch: batch[0].fail("no such product"))

    async with running(app):
        await app.publish("prices", 1)
        await app.publish_many("prices", [2])
        await app.publish("prices", 3, headers={"traceparent": FOREIGN})
        (run,) = await soon(lambda: finished(SpanKind.CONSUMER))

    own = [span.context.span_id for span in finished(SpanKind.PRODUCER)[:2]]
    assert [link.context.span_id for link in run.links] == [*own, 0xB7AD6B7169203331]
    assert (run.parent, run.status.status_code) == (None, StatusCode.ERROR)


async def test_odd_headers_do_not_keep_a_message_from_running(finished, client):
    app = shop(emails={})
    app.handler("emails")(lambda message: None)
    odd = [7, b"\xff", "nonsense", {"a": 1}]

    async with running(app):
        for value in odd:
            await app.publish("emails", 1, headers={"traceparent": value, "baggage": value})
        for raw in odd_properties().values():
            client.publish("shop", "emails", 1, raw=raw)
        await soon(lambda: len(finished(SpanKind.CONSUMER)) == len(odd) + len(odd_properties()))

    assert all(span.status.is_ok for span in finished(SpanKind.CONSUMER))


async def test_without_an_sdk_nothing_is_wrapped_or_added():
    app, seen = shop(emails={}), []
    app.handler("emails")(lambda message: seen.append(message.headers))
    async with running(app):
        await app.publish("emails", 1)
        await soon(lambda: seen)
    assert seen == [{}]
    assert tracing.handling(asyncio.sleep, "emails", QueueRole.PRIMARY) is asyncio.sleep
