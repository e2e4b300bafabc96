"""A migration waits for the management API's samples, which are usually 5 s apart."""

from contextlib import contextmanager

from twopool.devbroker.node import throwaway_node


@contextmanager
def quickly_sampling_node():
    kept = ("global.minute", "basic.minute", "detailed.10")
    config = {f"management.sample_retention_policies.{each}": 1 for each in kept}
    with throwaway_node(config=config | {"collect_statistics_interval": 500}) as node:
        # No shorter: on 3.10, a new queue crashes if it ticks before its first write is on disk.
        node.ctl("eval", "application:set_env(rabbit, quorum_tick_interval, 2000).")
        yield node
