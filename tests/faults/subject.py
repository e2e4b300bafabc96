"""The app that the fault tests run. It does what each message says, and keeps a journal.

    sleep   take this many seconds
    gate    wait until a file of this name exists; `gate_again` replaces it on a redelivery
    fail    fail this many attempts; or with `fail_until`, until a file of that name exists
    do      one of `MISDEEDS`

A route with a buffer gets a batch handler, and one named "plain..." a handler in a thread.
"""

import asyncio
import json
import os
import re
import signal
import sys
import threading
import time
import tomllib
from pathlib import Path

from twopool import App, Park, Retry

JOURNAL = os.open("journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def park(message):
    raise Park("as ordered")


def cancel(message):
    raise asyncio.CancelledError


def spin(message):
    while True:
        pass


def complain(message):
    """At length, and with only every tenth retry through the ladder, to be quick."""
    if message.attempt == message.data.get("until"):
        raise Park("x" * 300_000)
    raise Retry(after=0 if message.attempt % 10 else 0.1) from ValueError("x" * 300_000)


MISDEEDS = {
    None: lambda message: None,
    "park": park,
    "cancel": cancel,
    "complain": complain,
    "crash": lambda message: os._exit(70),
    "exit": lambda message: sys.exit(3),
    "abort": lambda message: os.abort(),
    "kill": lambda message: os.kill(os.getpid(), signal.SIGKILL),
    "spin": spin,
    "backtrack": lambda message: re.match(r"(a+)+$", "a" * 50 + "!"),
    "block": lambda message: time.sleep(message.data["seconds"]),
    "block once": lambda message: time.sleep(message.data["seconds"] * (message.attempt == 1)),
    "allocate": lambda message: b"x" * message.data["bytes"],
    "hang": lambda message: threading.Event().wait(),
}


def note(event, message, began):
    """One write to a file opened for appending: it survives SIGKILL, and workers can share it."""
    entry = {
        "event": event,
        "id": message.data["id"],
        "key": message.data.get("key"),
        "attempt": message.attempt,
        "pool": message.pool,
        "began": began,
        "at": time.time(),
        "group": message.group,
        "pid": os.getpid(),
        "worker": os.getsid(0),
    }
    os.write(JOURNAL, json.dumps(entry).encode() + b"\n")


async def linger(message):
    orders = message.data
    gate = (message.redelivered and orders.get("gate_again")) or orders.get("gate")
    while gate and not Path(gate).exists():
        await asyncio.sleep(0.02)
    await asyncio.sleep(orders.get("sleep", 0))


def finish(message, began):
    MISDEEDS[message.data.get("do")](message)
    is_down = not Path(message.data.get("fail_until", ".")).exists()
    if is_down or message.attempt <= message.data.get("fail", 0):
        raise RuntimeError("as ordered")
    note("done", message, began)


async def handle(message):
    note("run", message, began := time.time())
    await linger(message)
    finish(message, began)


def handle_in_thread(message):
    note("run", message, began := time.time())
    finish(message, began)


async def handle_batch(batch):
    began = time.time()
    for message in batch:
        note("run", message, began)
    await linger(batch[0])
    for message in batch:
        try:
            finish(message, began)
        except (RuntimeError, Park) as error:
            message.fail(error)


app = App()
for name, route in tomllib.loads(Path("twopool.toml").read_text())["routes"].items():
    if "buffer" in route:
        app.batch(name)(handle_batch)
    else:
        app.handler(name)(handle_in_thread if name.startswith("plain") else handle)
