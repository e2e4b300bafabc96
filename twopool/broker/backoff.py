"""How long to pause before asking the broker again."""

import logging

import tenacity

from twopool.errors import AccessRefused, TwopoolError

log = logging.getLogger("twopool.broker")


def keep_trying(doing: str, longest: float = 5) -> tenacity.AsyncRetrying:
    """Try until it works, with backoff and jitter. A fault is logged when it is a new one.

    `AccessRefused` is raised: only a restart picks up a new password.
    """
    logged = ""

    def report(state: tenacity.RetryCallState) -> None:
        nonlocal logged
        assert state.outcome is not None
        fault = str(state.outcome.exception())
        if fault != logged:
            logged = fault
            log.warning("cannot %s, and will keep trying: %s", doing, fault)

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(TwopoolError)
        & tenacity.retry_if_not_exception_type(AccessRefused),
        wait=tenacity.wait_random_exponential(multiplier=0.2, min=0.1, max=longest),
        before_sleep=report,
    )
