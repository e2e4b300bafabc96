"""Reading the file, the environment and `.env`. A flag beats those two, which beat the file."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError
from yarl import URL

from twopool.config.namespace import Config, merge
from twopool.config.route import Route
from twopool.config.section import BadSetting, suggest
from twopool.config.toml import read_toml
from twopool.config.urls import parse_urls
from twopool.errors import ConfigError


class _Environment(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TWOPOOL_",
        env_nested_delimiter="__",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
        frozen=True,
        hide_input_in_errors=True,
    )


class Settings(_Environment):
    """What differs by deployment."""

    url: SecretStr = SecretStr("amqp://guest:guest@localhost/")
    config: Path = Path("twopool.toml")
    management_url: SecretStr | None = None
    dedup_url: SecretStr | None = None
    outbox_url: SecretStr | None = None
    console_token: SecretStr | None = None
    console_password: SecretStr | None = None

    @property
    def urls(self) -> tuple[URL, ...]:
        return parse_urls(self.url.get_secret_value())


class _Overrides(_Environment):
    namespace: str | None = None
    ack_timeout: str | None = None
    defaults: dict[str, Any] | None = None
    routes: dict[str, Any] | None = None
    schedules: dict[str, Any] | None = None


E = TypeVar("E", bound=_Environment)


framework_settings: Callable[[], Mapping[str, Any]] = dict
"""Django's `TWOPOOL`. It has the keys of `Settings`, and those of the file, which it replaces."""


def load_settings(**flags: object) -> Settings:
    """A flag that is None was not given."""
    given = {k: v for k, v in flags.items() if v is not None}
    settings = _read_environment(Settings, **given)
    unset = Settings.model_fields.keys() - settings.model_fields_set
    more = {k: v for k, v in framework_settings().items() if k in unset and v}
    return _read_environment(Settings, **given, **more) if more else settings


def load_config(path: str | Path | None = None) -> Config:
    settings = load_settings(config=path)
    written = {k: v for k, v in framework_settings().items() if k not in Settings.model_fields}
    if written and "config" not in settings.model_fields_set:
        path = "settings.TWOPOOL"
    else:
        path = settings.config
        written = read_toml(path)
    overrides = _read_environment(_Overrides).model_dump(exclude_none=True)
    for table in ("routes", "schedules"):
        if table in overrides and isinstance(known := written.get(table), dict):
            overrides[table] = {_name(key, table, known): v for key, v in overrides[table].items()}
    try:
        return Config(**merge(written, overrides))
    except BadSetting as fault:
        source = f"{path} with its TWOPOOL_ overrides" if overrides else path
        raise ConfigError(f"{source}: {_dotted_name(fault, written) or fault}") from None


def _dotted_name(fault: BadSetting, written: dict[str, Any]) -> str | None:
    """TOML reads `[routes.order.created]` as a table `created` in the route `order`."""
    match fault.path:
        case ("routes", str(route), str(key)) if isinstance(written.get("routes"), dict):
            table = written["routes"].get(route)
            inner = table.get(key) if isinstance(table, dict) else None
        case _:
            return None
    if not isinstance(inner, dict) or key == "bind" or (key in Route.model_fields and not inner):
        return None
    if not all(name in Route.model_fields or isinstance(v, dict) for name, v in inner.items()):
        return None
    where = BadSetting(fault.path, "")
    advice = f"{where}: a route's name cannot have a dot; join its words with - or _"
    is_typo = not inner and get_close_matches(key[:80], Route.model_fields, cutoff=0.8)
    return f"{advice}, or did you mean {is_typo[0]!r}?" if is_typo else advice


def _name(key: str, table: str, known: dict[str, Any]) -> str:
    """A variable's name has no case and no dashes."""
    for name in (key, *known):
        if name in known and name.lower().replace("-", "_") == key.replace("-", "_"):
            return name
    variable = f"TWOPOOL_{table}__{key}".upper()
    raise ConfigError(f"{variable}: no such {table.removesuffix('s')}; {suggest(key, known)}")


def _read_environment(kind: type[E], **flags: Any) -> E:
    try:
        return kind(**flags)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"TWOPOOL_{str(first['loc'][0]).upper()}: {first['msg']}"
    except UnicodeDecodeError:
        problem = ".env: not UTF-8; save it with that encoding"
    except RecursionError:
        problem = "a TWOPOOL_ variable is nested too deeply"
    except (SettingsError, OSError) as error:
        problem = f"the environment or .env cannot be read: {error}"
    raise ConfigError(problem)
