"""Faults of a node that a test has started for itself."""


def crash(node):
    """Kill the node.

    RabbitMQ saves its register of quorum queues about half a second after a declare, and forgets a
    queue if it dies sooner. A test's queues are that young, so the register is saved first.
    """
    node.ctl("eval", "[dets:sync(Table) || Table <- dets:all()].")
    node.kill()
