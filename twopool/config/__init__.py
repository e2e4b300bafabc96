"""Settings: what `twopool.toml` says about routes, and what the environment says about brokers."""

from twopool.config.load import Settings, load_config, load_settings
from twopool.config.namespace import Config
from twopool.config.route import (
    Bind,
    BreakerSettings,
    BufferSettings,
    Dedup,
    Group,
    GroupBreaker,
    Kind,
    Limit,
    Order,
    Primary,
    Route,
    Schedule,
    Secondary,
)
from twopool.config.units import Rate, format_duration, parse_duration
from twopool.config.urls import describe, parse_urls, vhost

__all__ = [
    "Bind",
    "BreakerSettings",
    "BufferSettings",
    "Config",
    "Dedup",
    "Group",
    "GroupBreaker",
    "Kind",
    "Limit",
    "Order",
    "Primary",
    "Rate",
    "Route",
    "Schedule",
    "Secondary",
    "Settings",
    "describe",
    "format_duration",
    "load_config",
    "load_settings",
    "parse_duration",
    "parse_urls",
    "vhost",
]
