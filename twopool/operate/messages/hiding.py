"""RabbitMQ 4.3's delayed retry hides what a reader hands back, and AMQP does not count it."""

import asyncio
import time
from collections.abc import Iterable

from twopool.broker.management import NoManagement
from twopool.broker.port import Queue
from twopool.errors import TopologyError
from twopool.operate.live import LiveNamespace
from twopool.topology.policies import DELAYED_RETRY, Policies

FIRST_VERSION = (4, 3)
POLL = 0.1
LONGEST_WAIT = 600  # seconds


async def may_hide(live: LiveNamespace, queues: Iterable[str]) -> bool:
    """Refuse if a policy would hide messages. True if the management API cannot rule it out."""
    if (await live.session.connection()).version < FIRST_VERSION:
        return False
    try:
        policies = await asyncio.to_thread(Policies.read, live.management)
    except NoManagement:
        return True
    for queue in queues:
        for weakening in policies.weakenings(Queue(queue)):
            if weakening.key == DELAYED_RETRY:
                raise TopologyError(
                    f"policy {weakening.policy} sets {DELAYED_RETRY} on {queue}, so the broker "
                    "hides messages that were looked at, and no count would be right: change the "
                    "policy's pattern to leave out twopool's queues"
                )
    return False


async def wait_until_shown(live: LiveNamespace, queue: str, count: int, lasts: float) -> None:
    """The next command would miss them. `lasts` is how many seconds they stay in the queue."""
    began, is_told = time.monotonic(), False
    while (waited := time.monotonic() - began) < lasts:
        ready, consumers = await live.session.count(queue)
        if ready >= count or consumers:
            return
        cause = f"the broker hides messages of {queue}"
        if waited > LONGEST_WAIT:
            raise TopologyError(f"{cause}, so counts are wrong: remove {DELAYED_RETRY} from it")
        if waited > 1 and not is_told:
            live.progress.step(f"{cause}, as a {DELAYED_RETRY} policy does; waiting for them")
            is_told = True
        await asyncio.sleep(POLL)
