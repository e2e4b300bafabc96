"""`settings.TWOPOOL`, for every `App`, `Publisher` and command in the process."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.signals import setting_changed

from twopool.config import Config, Settings, load
from twopool.config.section import suggest
from twopool.errors import ConfigError

_KEYS = [*Settings.model_fields, *Config.model_fields, "lifespan"]


def written() -> dict[str, Any]:
    """Django's habit is upper case and the file's is lower case, so both will do."""
    table = getattr(settings, "TWOPOOL", {})
    if not isinstance(table, Mapping):
        raise ConfigError("settings.TWOPOOL should be a dict")
    keys = {str(key).lower(): value for key, value in table.items()}
    for key in keys.keys() - _KEYS:
        raise ConfigError(f"settings.TWOPOOL has no key {key!r}; {suggest(key, _KEYS)}")
    if keys.keys() & Config.model_fields.keys():
        if "config" in keys:
            raise ConfigError("settings.TWOPOOL has both a config file and routes: keep one")
    elif base := getattr(settings, "BASE_DIR", None):
        keys["config"] = Path(base, keys.get("config") or "twopool.toml")
    return keys


@cache
def config() -> Config:
    return load.load_config()


def _forget(setting: str, **_: object) -> None:
    if setting == "TWOPOOL":
        config.cache_clear()


load.framework_settings = lambda: {k: v for k, v in written().items() if k != "lifespan"}
setting_changed.connect(_forget)
