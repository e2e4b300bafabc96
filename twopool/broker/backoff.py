"""How long to pause before asking the broker again."""

import logging

import tenacity

from twopool.errors import AccessRefused, TwopoolError
from twopool.log_limit import LogLimit

log = logging.getLogger("twopool.broker")


def keep_trying(doing: str, longest: float = 5) -> tenacity.AsyncRetrying:
    """Try until it works, with backoff and jitter. Each fault is logged once a minute.

    `AccessRefused` is raised: only a restart picks up a new password.
    """
    faults = LogLimit(log)

    def report(state: tenacity.RetryCallState) -> None:
        assert state.outcome is not None
        faults.warning(f"cannot {doing}, and will keep trying: {state.outcome.exception()}")

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(TwopoolError)
        & tenacity.retry_if_not_exception_type(AccessRefused),
        wait=tenacity.wait_random_exponential(multiplier=0.2, min=0.1, max=longest),
        before_sleep=report,
    )
