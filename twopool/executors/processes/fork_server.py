"""A process with one thread and no event loop, which forks when the main process asks."""

import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

from twopool.executors.processes.pipe import frame

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

Entry = Callable[[socket.socket, int], None]  # takes its pipe, and one more descriptor


def fork(run: Callable[[], None]) -> int:
    """The child leads a process group, so that it can be killed with all that it starts."""
    flush_output()
    if not (pid := os.fork()):
        end(_status_of(run))
    with suppress(OSError):
        os.setpgid(pid, pid)
    return pid


def _status_of(run: Callable[[], None]) -> int:
    try:
        os.setpgid(0, 0)  # not a session, in which a lower priority would count for nothing
        _leave_signals_to_the_main_process()
        run()
    except (EOFError, ConnectionError):  # the main process is gone
        return 0
    except SystemExit as leaving:
        return leaving.code if isinstance(leaving.code, int) else 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def end(status: int) -> NoReturn:
    """A plain exit would unwind the stack of the process that this one was forked from."""
    flush_output()
    os._exit(status)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def serve(
    control: socket.socket, entry: Entry, others: Mapping[socket.socket, Callable[[], None]]
) -> None:
    """Until a socket closes. It reports each child's id, and later its exit status."""
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    earlier = signal.signal(signal.SIGCHLD, _do_nothing)

    def start(pipe: int, extra: int) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, earlier)
        for sock in (control, woken, wake, *others):
            sock.close()
        entry(socket.socket(fileno=pipe), extra)

    actions = dict(others)
    actions[control] = partial(_fork_one, control, start)
    actions[woken] = partial(_reap, control, woken)
    poll = select.poll()
    by_descriptor = {sock.fileno(): action for sock, action in actions.items()}
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    try:
        while True:
            for descriptor, _ in poll.poll():
                by_descriptor[descriptor]()
    finally:
        signal.set_wakeup_fd(-1)  # its socket closes now, and a child may still end


def _fork_one(control: socket.socket, start: Callable[[int, int], None]) -> None:
    request, descriptors, _, _ = socket.recv_fds(control, 1, 2)
    if not request:
        raise EOFError
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    try:
        answer = frame("forked", fork(partial(start, *descriptors)))
    except OSError as error:
        answer = frame("refused", str(error))
    for descriptor in descriptors:
        os.close(descriptor)
    control.sendall(answer)


def _reap(control: socket.socket, woken: socket.socket) -> None:
    woken.recv(4096)
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            control.sendall(frame("exited", ended[0], os.waitstatus_to_exitcode(ended[1])))


def _leave_signals_to_the_main_process() -> None:
    """A service manager may signal every process. Ignoring would be passed on to programs."""
    for number in STOP_SIGNALS:
        signal.signal(number, _do_nothing)


def heed_signals() -> None:
    """A process that the user's code forks must die when it is told to."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is _do_nothing:
            signal.signal(number, signal.SIG_DFL)


def _do_nothing(*_: object) -> None:
    pass
