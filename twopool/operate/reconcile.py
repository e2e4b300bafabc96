"""One run of `twopool declare`, from the first look at the broker to the last."""

from dataclasses import dataclass
from typing import NamedTuple

from twopool.operate.adopt import adopt, check_adoption
from twopool.operate.declare import declare, return_strays
from twopool.operate.migrate import migrate
from twopool.operate.site import Site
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


async def reconcile(site: Site, *, migrating: bool, adoption: Adoption | None) -> Outcome:
    before = await site.survey()
    if adoption:
        await check_adoption(site, *adoption)
    await (migrate(site) if migrating else declare(site, before))
    strays = await return_strays(site)
    adopted = await adopt(site, *adoption) if adoption else 0
    after = await site.survey()
    left = after.changes()
    return Outcome(after, tuple(c for c in before.changes() if c not in left), strays, adopted)
