"""`publish_sync`: in threads and greenlets, and over connections that break."""

import itertools
import logging
import math
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from pamqp.commands import Basic, Exchange
from pydantic import BaseModel, field_serializer
from yarl import URL

from tests.support import eventually, fields
from tests.support.proxy import Proxy
from twopool import AccessRefused, OutcomeUnknown, Publisher, Rejected, Unavailable, Unroutable
from twopool.broker import blocking_sender, blocking_session, send_queue


@pytest.fixture
def proxy(client, url):
    client.call(Exchange.Declare(exchange="shop", durable=True))
    client.declare_queue("inbox", {"x-queue-type": "quorum"}, bind=("shop", "emails"))
    with Proxy(url) as opened:
        yield opened


@pytest.fixture
def publisher(proxy):
    return Publisher("shop", proxy.url, timeout=30)


def test_data_is_read_and_serialised_in_the_callers_thread(publisher):
    threads = []

    class Row(BaseModel):
        id: int

        @field_serializer("id")
        def note(self, value):
            threads.append(threading.current_thread())
            return value

    publisher.publish_sync("emails", Row(id=0))
    publisher.publish_many_sync("emails", (Row(id=n) for n in (1, 2)))
    assert set(threads) == {threading.current_thread()}


def test_many_threads_share_one_connection_and_each_gets_its_own_answer(publisher, proxy, client):
    def publish(number):
        try:
            return bool(publisher.publish_sync("emails" if number % 10 else "emials", number))
        except Unroutable:
            return False

    with ThreadPoolExecutor(40) as threads:
        assert list(threads.map(publish, range(1000))) == [n % 10 > 0 for n in range(1000)]
    assert sorted(m.json for m in client.take("inbox")) == [n for n in range(1000) if n % 10]
    assert proxy.connections == 1


PATCH = "monkey.patch_all()"
IMPORT = "from twopool import Publisher; publisher = Publisher('shop', timeout=30)"


@pytest.mark.parametrize(
    "steps",
    [
        [PATCH, IMPORT],
        [IMPORT, PATCH],
        [IMPORT, "publisher.publish_many_sync('emails', [-1])", PATCH],
        ["monkey.patch_all(thread=False)", IMPORT],
    ],
    ids=["patched first", "imported first", "used first", "threads unpatched"],
)
def test_greenlets_publish_and_others_run_meanwhile(proxy, client, spawn, write, steps):
    program = f"""
        import gevent
        from gevent import monkey
        {"; ".join(steps)}

        def beat():
            while True:
                beats.append(gevent.sleep(0.001))

        beats = []
        gevent.spawn(beat)
        callers = [gevent.spawn(publisher.publish_sync, "emails", n) for n in range(200)]
        gevent.joinall(callers, raise_error=True)
        beats.clear()
        publisher.publish_sync("emails", 200)
        assert beats
    """
    proxy.delay = 0.02
    file, env = write("web.py", program), {"TWOPOOL_URL": proxy.url}
    process = spawn("-W", "ignore", file, program=sys.executable, env=env)
    assert (process.wait(), process.output) == (0, "")
    assert sorted(m.json for m in client.take("inbox") if m.json >= 0) == list(range(201))
    assert proxy.connections <= 2


@pytest.mark.parametrize("fault", [Proxy.cut, Proxy.stall])
def test_a_connection_that_died_while_idle_costs_no_error_and_no_duplicate(
    publisher, proxy, client, monkeypatch, fault
):
    publisher.publish_sync("emails", 1)
    monkeypatch.setattr(blocking_session, "DOUBTED_AFTER", 0.5)
    assert fault(proxy) == 1
    time.sleep(0.6)
    began = time.monotonic()
    publisher.publish_sync("emails", 2)
    assert time.monotonic() - began < blocking_session.LONGEST_SILENCE
    assert [message.json for message in client.take("inbox")] == [1, 2]


def test_a_message_whose_confirm_is_lost_is_sent_again_with_its_id(publisher, proxy, client):
    proxy.trap(Basic.Ack, to_broker=False, cut=True)
    made = publisher.publish_sync("emails", 1)
    ids = [fields(message.properties)["message_id"][1:] for message in client.take("inbox")]
    assert ids == [made.encode()] * 2


def test_a_silent_broker_leaves_the_outcome_unknown_and_the_next_call_works(proxy):
    publisher = Publisher("shop", proxy.url, timeout=3)
    sprung = proxy.trap(Basic.Publish, to_broker=True, cut=False)
    with pytest.raises(OutcomeUnknown, match="did not answer"):
        publisher.publish_sync("emails", 1)
    assert sprung.is_set()
    publisher.publish_sync("emails", 2)


@pytest.mark.parametrize("options", [{}, {"delay": 5}])
def test_errors_are_those_of_the_async_call(url, client, free_port, options):
    for address, timeout, error, text in (
        (URL(url).with_port(free_port), 0.5, Unavailable, "Connection refused"),
        (URL(url).with_password("wrong"), 600, AccessRefused, "refused the login"),
        (URL(url).with_path("/none"), 600, AccessRefused, "refused the vhost"),
        (URL(url).with_query(auth="external"), 600, AccessRefused, "mechanism"),
        (url, 30, Unroutable, "twopool declare"),
    ):
        with pytest.raises(error, match=text):
            Publisher("shop", str(address), timeout=timeout).publish_sync("emails", 1, **options)


def test_a_refused_message_does_not_spoil_the_next(publisher, proxy, client):
    client.declare_queue(
        "full", {"x-max-length": 0, "x-overflow": "reject-publish"}, bind=("shop", "sms")
    )
    hasty = Publisher("shop", proxy.url, timeout=2)
    with pytest.raises((Unavailable, OutcomeUnknown), match="the queue is full"):
        hasty.publish_sync("sms", 1)
    with pytest.raises(Rejected, match="unacceptable_type_in_header"):
        publisher.publish_sync("emails", 1, headers={"CC": 1})
    for each in (hasty, publisher):
        each.publish_sync("emails", b"x" * 3_000_000)
    assert [len(message.body) for message in client.take("inbox")] == [3_000_000] * 2


@pytest.fixture
def in_a_loop(publisher, monkeypatch):
    """Each call now counts as coming straight after the last, and so is sent the short way."""
    publisher.publish_sync("emails", "first")
    monkeypatch.setattr(blocking_sender, "JUST_NOW", math.inf)


@pytest.mark.usefixtures("in_a_loop")
def test_a_loop_of_calls_hears_of_each_that_fails(publisher, url, client):
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    client.declare_queue("full", full, bind=("shop", "full"))
    impatient = Publisher("shop", url, timeout=3)
    for sender, route, error in ((publisher, "none", Unroutable), (impatient, "full", Unavailable)):
        sender.publish_sync("emails", 1)
        with pytest.raises(error):
            sender.publish_sync(route, 2)
        sender.publish_sync("emails", 3)
    assert [message.json for message in client.take("inbox")] == ["first", 1, 3, 1, 3]


@pytest.mark.usefixtures("in_a_loop")
@pytest.mark.parametrize(("frame", "copies"), [(Basic.Publish, 1), (Basic.Ack, 2)])
def test_a_loop_of_calls_outlasts_its_connection(publisher, proxy, client, frame, copies):
    sprung = proxy.trap(frame, to_broker=frame is Basic.Publish, cut=True)
    ids = [publisher.publish_sync("emails", n) for n in (1, 2)]
    assert sprung.is_set()
    sent = [fields(each.properties)["message_id"][1:].decode() for each in client.take("inbox")]
    assert sent[1:] == [ids[0]] * copies + [ids[1]]


def test_the_next_node_of_a_cluster_takes_over(proxy, url, client):
    publisher = Publisher("shop", f"{proxy.url},{url}", timeout=30)
    publisher.publish_sync("emails", 1)
    proxy.cut()
    publisher.publish_sync("emails", 2)
    assert (client.count("inbox"), proxy.connections) == (2, 1)


def test_a_signal_handler_may_publish_or_raise_in_the_middle_of_a_call(publisher, proxy, client):
    def interrupt(*_):
        publisher.publish_sync("emails", "from the handler")
        raise InterruptedError

    def strike():
        eventually(sprung.is_set)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    sprung = proxy.trap(Basic.Publish, to_broker=True, cut=False)
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        threading.Thread(target=strike).start()
        with pytest.raises(InterruptedError):
            publisher.publish_sync("emails", "interrupted")
    finally:
        signal.signal(signal.SIGUSR1, before)
    proxy.cut()  # the interrupted message must not be sent on the next connection
    publisher.publish_sync("emails", "after")
    assert [message.json for message in client.take("inbox")] == ["from the handler", "after"]


@pytest.fixture(params=[0, math.inf], ids=["the long way", "the short way"])
def at_each_point(request, publisher, monkeypatch):
    """Publishes "outer" over and over, and calls a function at the next point of each call.

    Python runs a signal's handler as a function begins, or as one written in C returns.
    """
    monkeypatch.setattr(blocking_sender, "JUST_NOW", request.param)

    def reaches(point, handler, afterwards):
        points = itertools.count()

        def interrupt(frame, event, _):
            if event in ("call", "c_return") and next(points) == point:
                handler()

        publisher.publish_sync("emails", "before")
        with suppress(InterruptedError):
            try:
                sys.setprofile(interrupt)
                publisher.publish_sync("emails", "outer")
            finally:
                sys.setprofile(None)
        afterwards()
        return next(points) > point

    def run(handler, afterwards=bool):
        reached = []
        is_reached = partial(reaches, handler=handler, afterwards=afterwards)
        points = itertools.takewhile(is_reached, itertools.count())
        (thread := threading.Thread(target=reached.extend, args=[points], daemon=True)).start()
        eventually(lambda: not thread.is_alive())
        assert len(reached) > 40
        return len(reached)

    return run


def test_a_signal_handler_may_publish_at_any_point_of_a_call(publisher, client, at_each_point):
    count = at_each_point(lambda: publisher.publish_sync("emails", "inner"))
    sent = Counter(message.json for message in client.take("inbox"))
    assert sent == {"inner": count, "before": count + 1, "outer": count + 1}


def test_a_signal_handler_that_raises_at_any_point_holds_up_no_thread(
    publisher, client, at_each_point, monkeypatch
):
    def interrupt():
        raise InterruptedError

    def publish_in_another_thread():
        assert not blocking_sender.open_calls.get()
        with ThreadPoolExecutor(1) as threads:
            threads.submit(publisher.publish_sync, "emails", "other").result()

    monkeypatch.setattr(send_queue, "PAUSE", 0)
    count = at_each_point(interrupt, publish_in_another_thread)
    sent = Counter(message.json for message in client.take("inbox"))
    assert sent["other"] == sent["before"] == count + 1


def test_a_log_handler_that_publishes_while_the_broker_is_down_gets_an_error(free_port):
    publisher = Publisher("shop", f"amqp://127.0.0.1:{free_port}", timeout=0.3)
    handler = logging.Handler()
    handler.emit = lambda record: publisher.publish_sync("logs", record.getMessage())
    logging.getLogger("twopool").addHandler(handler)
    try:
        with pytest.raises(Unavailable):
            publisher.publish_sync("emails", 1)
    finally:
        logging.getLogger("twopool").removeHandler(handler)


def test_any_number_of_items_is_read_as_it_is_sent(publisher, client):
    def items():
        yield from range(2500)
        assert client.count("inbox") >= 1500
        publisher.publish_sync("emails", 2500)

    assert publisher.publish_many_sync("emails", items()) == 2500
    assert [message.json for message in client.take("inbox")] == list(range(2501))
