"""Why a connection could not be opened, in words that say what to check and hold no secret."""

import os
import ssl

from aiormq import AuthenticationError
from yarl import URL

from twopool.broker import tls
from twopool.broker.dial import CONNECT_TIMEOUT
from twopool.config import describe
from twopool.errors import AccessRefused, Unavailable
from twopool.wire.frames import Closed


def diagnose(url: URL, closed: Closed | None, error: BaseException) -> Unavailable:
    broker = f"the broker at {describe(url)}"
    cause = error.__cause__ or error
    if closed and closed.code == 403:
        return AccessRefused(f"{broker} refused the login: check the user and the password")
    # A limit on connections has the same code, and passes.
    if closed and closed.code == 530 and "connection limit" not in closed.text:
        return AccessRefused(f"{broker} refused the vhost: {closed.text}")
    if isinstance(error, AuthenticationError):
        return AccessRefused(f"{broker} does not offer the login mechanism in the URL's auth=")
    if refusal := tls.refusal(broker, cause):
        return AccessRefused(refusal)
    if isinstance(cause, ssl.SSLError):
        return Unavailable(f"TLS with {broker} failed: is that a TLS port? {cause}")
    if isinstance(error, TimeoutError):
        why = f"no answer in {CONNECT_TIMEOUT} s"
    elif closed:
        why = closed.text
    elif isinstance(cause, OSError) and isinstance(cause.errno, int) and cause.errno > 0:
        why = os.strerror(cause.errno)
    else:
        why = str(cause) or type(cause).__name__
    return Unavailable(f"cannot reach {broker}{' over TLS' * (url.scheme == 'amqps')}: {why}")
