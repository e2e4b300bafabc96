"""The switch for OpenTelemetry. It is imported only once the application has set it up."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from yarl import URL

from twopool.headers import QueueRole

Call = Callable[[Any], Awaitable[object]]

TIMED_OUT = "twopool: the run timed out"
"""Cancel a run with this message, and its span reports a `TimeoutError`."""


def handling(
    call: Call, route: str, pool: QueueRole, *, namespace: str, queue: str, urls: Sequence[URL] = ()
) -> Call:
    """The handler's call inside a span, or the very same call."""
    if not is_on():
        return call
    from twopool.observe import spans

    return spans.Processing(route, pool, namespace, queue, urls).around(call)


def flush() -> None:
    """Before a process ends without its exit functions."""
    if is_on():
        getattr(sys.modules["opentelemetry.trace"].get_tracer_provider(), "force_flush", bool)()


def is_on() -> bool:
    """Only then may `spans` be imported."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_tracer_provider"):  # a thread is importing it
        return False
    idle = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return not isinstance(trace.get_tracer_provider(), idle)
