"""What twopool raises, and what a handler raises to steer its message."""

import math
from datetime import timedelta


class TwopoolError(Exception):
    """A fault whose text is fit to show a user: one line, and no secret."""

    exit_status = 1

    published = 0
    """From `publish_many`: this many items at the front are confirmed. The next may be too."""


class ConfigError(TwopoolError, ValueError):
    """A setting, an argument or a handler is wrong. Nothing was sent to the broker."""

    exit_status = 2


class TopologyError(TwopoolError):
    """The broker's topology differs from the configuration."""

    exit_status = 3


class BrokerError(TwopoolError):
    """The broker did not do what was asked."""


class Unavailable(BrokerError):
    """The broker could not be reached or would not take work. Nothing was published."""


class AccessRefused(Unavailable):
    """The login, the vhost or the certificate was refused, so trying again will not help."""


class Unroutable(BrokerError):
    """No queue is there for the message. It was not published."""


class OutcomeUnknown(BrokerError):
    """The message was sent but not confirmed in time. It may or may not arrive."""


class Rejected(BrokerError):
    """The broker refused this one request, with an AMQP reply code such as 403, 404 or 406."""

    def __init__(self, text: str, code: int = 406) -> None:
        super().__init__(text)
        self.code = code


class InvalidBody(TwopoolError, ValueError):
    """A body is not what its handler declared. The message is parked at once."""


class Retry(Exception):
    """Run the message again, `after` this many seconds instead of the schedule's delay.

    With `count=False` the run spends no attempt.
    """

    after: float | None = None
    count = True

    def __init__(self, after: float | timedelta | None = None, *, count: bool = True) -> None:
        super().__init__("the handler asked for a retry")
        self.after = None if after is None else seconds("after", after)
        self.count = count


class Park(Exception):
    """Give up on the message: it goes to the parked queue with this reason."""


def unwrap_group(error: BaseException) -> BaseException:
    """What an exception group, as from a `TaskGroup`, means for its message.

    `Park` beats `InvalidBody`, which beats real errors, which beat `Retry`. Any other error is
    returned as it is.
    """
    if not isinstance(error, BaseExceptionGroup):
        return error
    errors = leaves(error)
    for verdict in (Park, InvalidBody):
        for each in errors:
            if isinstance(each, verdict):
                return each
    if real := [each for each in errors if not isinstance(each, Retry)]:
        return real[0] if len(real) == 1 else error
    retries = [each for each in errors if isinstance(each, Retry)]
    longest = max(retries, key=lambda retry: -1 if retry.after is None else retry.after)
    if longest.count or not any(retry.count for retry in retries):
        return longest
    return Retry(longest.after)


def leaves(error: BaseException) -> list[BaseException]:
    """The errors in a group and in the groups inside it, in order."""
    found, pending = [], [error]
    while pending:
        if isinstance(each := pending.pop(), BaseExceptionGroup):
            pending += reversed(each.exceptions)
        else:
            found.append(each)
    return found


LONGEST_WAIT = 1000 * 365 * 86400


def seconds(name: str, span: float | timedelta) -> float:
    """Check a length of time that a caller passed as `name`. One in the past is zero."""
    value = span.total_seconds() if isinstance(span, timedelta) else span
    if not isinstance(value, int | float) or math.isnan(value) or value > LONGEST_WAIT:
        raise ConfigError(f"{name}={span!r}: give seconds or a timedelta, under 1,000 years")
    return max(value, 0)
