"""Faults on the broker's side. All but the last are for a node that a test started for itself."""

from contextlib import contextmanager

from tests.support.waiting import eventually
from twopool.errors import TwopoolError

# A dead letter that falls due while its node boots is tried again only after 180 s by default.
QUICK_DEAD_LETTERS = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 3000}]}]."


def save_queues(node):
    """A node forgets a quorum queue if it is killed within about half a second of the declare."""
    node.ctl("eval", "[dets:sync(Table) || Table <- dets:all()].")


def crash(node):
    save_queues(node)
    node.kill()


@contextmanager
def memory_alarm(node):
    _set_watermark(node, "0.0000001", alarm=True)
    try:
        yield
    finally:
        _set_watermark(node, "0.6", alarm=False)


def _set_watermark(node, share, alarm):
    node.ctl("set_vm_memory_high_watermark", share)
    eventually(lambda: ("memory" in node.ctl("eval", "rabbit_alarm:get_alarms().")) == alarm)


def slow_down_disk(node, least_ms, most_ms):
    """For good, quorum queues apply each ack, return and publish up to that much later."""
    node.ctl(
        "eval",
        f"""spawn(fun Lag() ->
            catch sys:suspend(ra_log_wal),
            timer:sleep({least_ms} + rand:uniform({most_ms - least_ms})),
            catch sys:resume(ra_log_wal),
            timer:sleep(1),
            Lag()
        end).""",
    )


@contextmanager
def busy_queue(node, vhost, queue):
    """A quorum queue that answers nothing meanwhile."""
    name = f'binary_to_atom(<<"{vhost}_{queue}">>)'
    node.ctl("eval", f"ok = sys:suspend({name}).")
    try:
        yield
    finally:
        node.ctl("eval", f"ok = sys:resume({name}).")


def close_connections(node, vhost, *, expected):
    """Have the broker close twopool's connections, once it lists that many. Not the test's own."""

    def listed():
        names = [
            connection["name"]
            for connection in node.api("GET", "vhosts", vhost, "connections")
            if "twopool" in connection.get("user_provided_name", "")
        ]
        return len(names) >= expected and names

    for name in eventually(listed):
        try:
            node.api("DELETE", "connections", name)
        except TwopoolError as error:  # its worker may have ended at the loss of another
            if "gave 404" not in str(error):
                raise
