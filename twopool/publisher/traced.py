"""The span around one call of a publisher."""

from collections.abc import Iterator
from contextlib import contextmanager

from yarl import URL

from twopool.observe import spans
from twopool.publisher.draft import Draft
from twopool.publisher.options import Options


@contextmanager
def sending(
    route: str, draft: Draft, options: Options, sender: object, first: URL
) -> Iterator[dict[str, str | int]]:
    """It makes the draft carry the trace. What the caller adds to the dict goes on the span."""
    exchange, key, _ = draft.target()
    names = {"correlation_id": spans.CORRELATION_ID, "group": "twopool.group"}
    given = {names[name]: str(value) for name, value in options.items() if name in names and value}
    learnt: dict[str, str | int] = {}

    def node() -> URL:
        return getattr(sender, "url", None) or first

    with spans.sending(route, exchange, key, node(), {**given}) as span:
        draft.carry(spans.carrier())
        try:
            yield learnt
        finally:
            span.set_attributes({**learnt, **spans.server(node())})
