import asyncio
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from yarl import URL

from tests.support import odd_properties, soon
from tests.support.embedded import QUICK, Runs, running, shop
from twopool import Message, Publisher, Retry, Unroutable
from twopool.headers import QueueRole
from twopool.observe import spans, tracing
from twopool.outbox.rows import new_row
from twopool.policy import volume
from twopool.wire.frames import Delivery, address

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


async def test_a_traced_delay_counts_once_towards_a_flood(finished, client, monkeypatch):
    monkeypatch.setattr(volume, "_COST_MS", volume.LONGEST_BULK_MS)  # a second one is a flood
    app = shop(emails={})
    Runs(app, "emails")
    async with running(app):
        await app.publish("emails", 1, delay=10)
    assert client.count("shop.delay.06") == 1
    assert finished(SpanKind.PRODUCER)[0].name == "send shop.delay.06:emails"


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
    assert traced(asyncio.sleep) is asyncio.sleep


def traced(call, urls=()):
    where = {"namespace": "shop", "queue": "shop.emails.primary", "urls": urls}
    return tracing.handling(call, "emails", QueueRole.PRIMARY, **where)


def delivered(exchange, key):
    return Message(Delivery(7, False, address(exchange, key), b"\0\0", b"1"))


async def test_spans_have_the_attributes_of_the_rabbitmq_conventions(finished, url):
    app = shop(emails={})
    app.handler("emails")(lambda message: None)
    async with running(app):
        made = await app.publish("emails", 1, correlation_id="c1")
        (run,) = await soon(lambda: finished(SpanKind.CONSUMER))
        await app.publish_many("emails", [1, 2], delay=64.5)

    one, many = finished(SpanKind.PRODUCER)
    both = {
        "messaging.system": "rabbitmq",
        "messaging.rabbitmq.destination.routing_key": "emails",
        "messaging.message.id": made,
        "messaging.message.conversation_id": "c1",
        "twopool.route": "emails",
    }
    assert one.name == "send shop:emails"
    assert dict(one.attributes) == both | {
        "messaging.operation.name": "send",
        "messaging.operation.type": "send",
        "messaging.destination.name": "shop:emails",
        "server.address": "127.0.0.1",
        "server.port": URL(url).port,
    }
    assert run.name == "process shop:emails:shop.emails.primary"
    assert run.attributes.items() >= both.items()
    assert run.attributes["messaging.destination.name"] == "shop:emails:shop.emails.primary"
    assert run.attributes["messaging.rabbitmq.message.delivery_tag"] == 1
    assert many.attributes["messaging.destination.name"] == "shop.delay.09:emails"
    assert many.attributes["messaging.batch.message_count"] == 2


@pytest.mark.parametrize("options", [{}, {"delay": 5}])
def test_a_failed_send_names_its_error_and_the_node_that_answered(
    finished, url, free_port, options
):
    with pytest.raises(Unroutable):
        Publisher("shop", f"{URL(url).with_port(free_port)},{url}").publish_sync("x", 1, **options)
    (span,) = finished(SpanKind.PRODUCER)
    assert (span.attributes["error.type"], span.status.status_code) == (
        "Unroutable",
        StatusCode.ERROR,
    )
    assert span.attributes["server.port"] == URL(url).port


@pytest.mark.parametrize(
    ("sources", "name", "destination"),
    [
        ([("", "shop.emails.primary")], "shop.emails.primary", "shop.emails.primary"),
        ([("users", "")], "users:shop.emails.primary", "users:shop.emails.primary"),
        ([("ev", "u.42")], "ev:{routing_key}:shop.emails.primary", "ev:u.42:shop.emails.primary"),
        ([("ev", "a"), ("ev", "b")], "ev:shop.emails.primary", "ev:shop.emails.primary"),
    ],
)
async def test_a_destination_leaves_out_what_is_empty_and_a_name_holds_no_id(
    finished, sources, name, destination
):
    async def handle(batch):
        pass

    await traced(handle, [URL("amqps://mq.example.com")])([delivered(*each) for each in sources])
    (span,) = finished(SpanKind.CONSUMER)
    assert span.name == f"process {name}"
    assert span.attributes["messaging.destination.name"] == destination
    assert (span.attributes["server.address"], span.attributes["server.port"]) == (
        "mq.example.com",
        5671,
    )


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_run_that_times_out_reports_a_timeout(finished, url, is_async):
    app, over = shop(emails={"timeout": "1s", "retry": {"attempts": 1}}), threading.Event()

    async def hang(message):
        await asyncio.Event().wait()

    app.handler("emails")(hang if is_async else lambda message: over.wait(60))
    async with running(app):
        await app.publish("emails", 1)
        (run,) = await soon(lambda: finished(SpanKind.CONSUMER))
        over.set()
    assert run.attributes["error.type"] == "TimeoutError"
    assert run.attributes["server.port"] == URL(url).port


async def test_a_run_that_is_cancelled_for_another_reason_does_not(finished):
    run = asyncio.create_task(traced(lambda _: asyncio.Event().wait())(delivered("shop", "emails")))
    await asyncio.sleep(0)
    run.cancel()
    await asyncio.wait([run])
    assert finished(SpanKind.CONSUMER)[0].attributes["error.type"] == "CancelledError"


def test_a_message_from_an_outbox_carries_the_callers_trace(finished):
    with trace.get_tracer_provider().get_tracer("web").start_as_current_span("POST") as request:
        _, row = new_row("shop", "emails", 1, {})
    assert f"{request.get_span_context().span_id:016x}".encode() in row["properties"]
