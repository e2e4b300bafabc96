"""One run of `twopool declare`, from the first look at the broker to the last."""

from dataclasses import dataclass
from typing import NamedTuple

from twopool.operate.declare import declare, return_strays
from twopool.operate.live import LiveNamespace
from twopool.operate.migration.adopt import adopt, check_adoption
from twopool.operate.migration.migrate import migrate
from twopool.topology.drift import Change, Drift


class Adoption(NamedTuple):
    queue: str
    route: str


@dataclass(frozen=True)
class Outcome:
    drift: Drift  # what still differs
    done: tuple[Change, ...] = ()
    strays: int = 0
    adopted: int = 0


async def reconcile(live: LiveNamespace, *, migrating: bool, adoption: Adoption | None) -> Outcome:
    before = await live.survey()
    if adoption:
        await check_adoption(live, *adoption)
    await (migrate(live) if migrating else declare(live, before))
    strays = await return_strays(live)
    adopted = await adopt(live, *adoption) if adoption else 0
    after = await live.survey()
    left = after.changes()
    return Outcome(after, tuple(c for c in before.changes() if c not in left), strays, adopted)
