"""Two pools of workers for RabbitMQ: fresh messages never wait behind retries."""

from typing import TYPE_CHECKING

from twopool.errors import (
    AccessRefused,
    ConfigError,
    OutcomeUnknown,
    Park,
    Rejected,
    Retry,
    TwopoolError,
    Unavailable,
    Unroutable,
)
from twopool.lazy import lazy_names

if TYPE_CHECKING:
    from twopool.app import App, Router
    from twopool.config import Config
    from twopool.executors.hooks import Parked
    from twopool.message import Message
    from twopool.publisher import Publisher
else:
    # Imported when first used, so that `twopool --help` need not load pydantic or aio-pika.
    _HOMES = {
        "App": "app",
        "Router": "app",
        "Config": "config",
        "Message": "message",
        "Parked": "executors.hooks",
        "Publisher": "publisher",
    }
    __getattr__ = lazy_names(__name__, _HOMES)

__all__ = [
    "AccessRefused",
    "App",
    "Config",
    "ConfigError",
    "Message",
    "OutcomeUnknown",
    "Park",
    "Parked",
    "Publisher",
    "Rejected",
    "Retry",
    "Router",
    "TwopoolError",
    "Unavailable",
    "Unroutable",
]
