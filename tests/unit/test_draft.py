"""A draft joins a message's bytes itself, and they must read back as what was asked for."""

from hypothesis import given
from hypothesis import strategies as st

from twopool.clock import Clock
from twopool.envelope import ROOM, Envelope
from twopool.publisher.draft import Draft
from twopool.topology.names import Names
from twopool.wire.frames import Delivery, address

NOW_MS = 1_800_000_000_000

texts = st.text(max_size=20) | st.just("\x0ctwopool-sentl")
own_headers = st.dictionaries(st.sampled_from("abc"), texts | st.integers(0, 9))
too_large = st.just({"a": "x" * ROOM})
options = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(("key", "group", "message_id", "correlation_id", "type"), texts),
        "content_type": st.just("text/plain"),
        "content_encoding": st.just("utf-8"),
        "headers": own_headers | too_large,
        "delay": st.sampled_from([0, 1, 90]),
        "expires": st.just(100),
    },
)


@given(options, st.sampled_from([{}, {"traceparent": "00-1"}]))
def test_a_message_has_all_its_options_and_no_others(options, trace):
    draft = Draft(Names("shop"), "emails", options, Clock(wall=lambda: NOW_MS / 1000))
    draft.carry(trace)
    for data, body, kind in ((1, b"1", "json"), (b"2", b"2", "octet-stream")):
        message_id, (exchange, key, properties, sent_body) = draft.message(data)
        got = Envelope.open(Delivery(1, False, address(exchange, key), properties, sent_body))

        fields = {"content_type": f"application/{kind}", "message_id": message_id}
        for name in (*fields, "correlation_id", "type", "content_encoding"):
            if name in options:
                fields[name] = options[name]
        assert got.sent_fields() == fields | {"delivery_mode": 2}
        assert message_id == fields["message_id"]
        assert got.properties.read_headers() == options.get("headers", {}) | trace
        assert (got.body, got.headers.sent) == (body, NOW_MS)
        assert (got.headers.key, got.headers.group) == (options.get("key"), options.get("group"))
        for name, moment in (("delay", got.headers.due), ("expires", got.headers.expires)):
            assert moment == (NOW_MS + 1000 * options[name] if name in options else None)
        assert len(properties) <= ROOM
