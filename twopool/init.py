"""Being a container's first process, to which the kernel gives no default signals and all orphans.

This is imported before anything slow, so that no early signal is lost.
"""

import os
import signal

_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_FORWARDED |= {signal.SIGUSR1, signal.SIGUSR2}


def fork_if_first_process() -> None:
    """It returns in a child. The first process stays, to pass signals on and to reap orphans."""
    if os.getpid() != 1:
        return
    watched = {*_FORWARDED, signal.SIGCHLD}
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
        return
    while True:
        if (number := signal.sigwait(watched)) != signal.SIGCHLD:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(0 if status == -signal.SIGTERM else 128 - status if status < 0 else status)
