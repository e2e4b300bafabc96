"""Fixtures for pytest, which imports this at every start: so the rest is imported when used."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from twopool.app import App
    from twopool.devbroker.node import Endpoint
    from twopool.testing.harness import Harness


@pytest.fixture
def twopool_harness() -> Iterator[Callable[..., "Harness"]]:
    """`twopool_harness(app)` opens a `Harness`, which is closed after the test."""
    from twopool.testing.harness import Harness

    def open_harness(app: "App", **options: Any) -> Harness:
        return stack.enter_context(Harness(app, **options))

    with ExitStack() as stack:
        yield open_harness


@pytest.fixture(scope="session")
def twopool_node() -> Iterator["Endpoint"]:
    """A real RabbitMQ on loopback, for all tests of the session."""
    from twopool.devbroker.node import throwaway_node

    with throwaway_node() as node:
        yield node


@pytest.fixture
def twopool_url(twopool_node: "Endpoint", monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """The URL of an empty vhost on that broker, for this test alone. Also set as TWOPOOL_URL."""
    with twopool_node.vhost() as url:
        monkeypatch.setenv("TWOPOOL_URL", url)
        monkeypatch.setenv("TWOPOOL_MANAGEMENT_URL", twopool_node.management_url)
        yield url
