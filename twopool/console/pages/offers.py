"""What can be done to parked and waiting messages, and how each deed is told."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from twopool.console.actions import Action, Done
from twopool.console.filters import Filters
from twopool.console.formats import clip, plural
from twopool.console.jobs import Job
from twopool.console.visit import Visit
from twopool.operate.live import open_namespace
from twopool.operate.messages.base import Messages
from twopool.operate.messages.summary import Summary
from twopool.operate.parked.queue import Parked
from twopool.operate.waiting.ladder import Waiting


class Order(NamedTuple):
    """An action that was confirmed."""

    visit: Visit
    action: Action
    counted: int
    with_expired: bool

    def told(self, text: str, done: int, accounted: int = 0) -> str:
        gone = self.counted - done - accounted
        rest = f" The other {gone:,} had left since the count." if gone > 0 else ""
        return text.format(plural(done, "message")) + rest


async def _replay(parked: Parked, order: Order) -> Done:
    done, left = await parked.replay(expired=order.with_expired)
    text = order.told("Replayed {} to the secondary pool.", done, left)
    return Done(text + (f" Left {left:,} that had expired." if left else ""))


async def _export(parked: Parked, order: Order) -> Done:
    path = order.visit.state.actions.file_for(order.action)
    try:
        with path.open("wb") as file:
            count = await parked.export(file)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return Done(order.told("Exported {}. Nothing was removed.", count), file=path)


async def _run(waiting: Waiting, order: Order) -> Done:
    return Done(order.told("Sent {} to the secondary pool.", await waiting.run()))


async def _purge(messages: Messages, order: Order) -> Done:
    return Done(order.told("Deleted {}.", await messages.purge()))


class Offer(NamedTuple):
    label: str
    effect: str
    work: Callable[[Any, Order], Awaitable[Done]]
    changes: bool = True


_PURGE = Offer("Purge", "They are deleted for good, and never run.", _purge)
OFFERS: dict[type[Messages], dict[str, Offer]] = {
    Parked: {
        "replay": Offer("Replay", "They go to the secondary pool, with fresh attempts.", _replay),
        "export": Offer(
            "Export", "They are written to a JSON Lines file, and stay parked.", _export, False
        ),
        "purge": _PURGE,
    },
    Waiting: {
        "run": Offer("Run", "They go to the secondary pool now, and keep their attempts.", _run),
        "purge": _PURGE,
    },
}


def offer(
    visit: Visit, kind: type[Messages], verb: str, filters: Filters, summary: Summary
) -> Action | None:
    """For the messages that the summary counted: no more, and none that came later."""
    state, chosen, count = visit.state, OFFERS[kind][verb], summary.total
    if not count:
        return None
    selection, with_expired = summary.counted(), "expired" in filters.query

    async def work(action: Action, job: Job[Done]) -> Done:
        order = Order(visit, action, count, with_expired)
        try:
            async with open_namespace(state.settings, state.config, job) as live:
                return await chosen.work(kind(live, selection), order)
        finally:
            if chosen.changes:
                state.looks.forget(kind)

    scope = [clip(words) for _, words in filters.described()]
    scope += [f"message {ref}" for ref in selection.refs]
    scope += ["expired ones too"] * with_expired
    title = f"{chosen.label} {plural(count, f'{kind.KIND} message')}"
    back = f"/{kind.KIND}{filters.broad_link('look')}"
    action = Action(title, "; ".join(scope) or "all routes", back, work, chosen.changes)
    return state.actions.offer(action)
