"""Handing messages back to a queue that is slow to apply them."""

from types import SimpleNamespace

from twopool.broker.held import Return
from twopool.reading import give_back


async def test_returns_never_pile_up_until_the_broker_would_merge_them(monkeypatch):
    monkeypatch.setattr(give_back, "SHORTEST_WAIT", 0)
    monkeypatch.setattr(give_back, "LONGEST_WAIT", 60)
    ready, in_flight, most = 0, 0, 0

    async def count(_):
        nonlocal ready, in_flight
        if in_flight:
            ready, in_flight = ready + 1, in_flight - 1
        return ready, 0

    def write(frames):
        nonlocal in_flight, most
        in_flight += len(frames)
        most = max(most, in_flight)

    requests = (Return(tag, 1, 1, b".") for tag in range(1, 101))
    held = SimpleNamespace(taken=100, returns=lambda *_, **__: requests, write=write, check=int)
    await give_back.give_back(SimpleNamespace(count=count), "queue", held, None)
    assert (ready + in_flight, most) == (100, give_back.REQUESTS_AT_ONCE)
