"""The switch for OpenTelemetry. It is imported only once the application has set it up."""

import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from twopool.headers import QueueRole

Call = Callable[[Any], Awaitable[object]]

_UNTRACED: AbstractContextManager[Mapping[str, str]] = nullcontext({})


def publishing(route: str) -> AbstractContextManager[Mapping[str, str]]:
    """A span around a publish. It gives the headers that carry the trace on."""
    if not _is_on():
        return _UNTRACED
    from twopool.observe import spans

    return spans.publishing(route)


def handling(call: Call, route: str, pool: QueueRole) -> Call:
    """The handler's call inside a span, or the very same call."""
    if not _is_on():
        return call
    from twopool.observe import spans

    return spans.handling(call, route, pool)


def _is_on() -> bool:
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_tracer_provider"):  # a thread is importing it
        return False
    idle = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return not isinstance(trace.get_tracer_provider(), idle)
