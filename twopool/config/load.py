"""Reading the file, the environment and `.env`. A flag beats those two, which beat the file."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError
from yarl import URL

from twopool.config.namespace import Config, merge
from twopool.config.section import BadSetting, suggest
from twopool.config.urls import parse_urls
from twopool.errors import ConfigError

LARGEST_FILE = 2**20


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

    @property
    def urls(self) -> tuple[URL, ...]:
        return parse_urls(self.url.get_secret_value())


class _Overrides(_Environment):
    namespace: str | None = None
    ack_timeout: str | None = None
    defaults: dict[str, Any] | None = None
    routes: dict[str, Any] | None = None


E = TypeVar("E", bound=_Environment)


def load_settings(**flags: object) -> Settings:
    """A flag that is None was not given."""
    return _read_environment(Settings, **{k: v for k, v in flags.items() if v is not None})


def load_config(path: str | Path | None = None) -> Config:
    path = load_settings(config=path).config
    written = _read_file(path)
    overrides = _read_environment(_Overrides).model_dump(exclude_none=True)
    if "routes" in overrides and isinstance(routes := written.get("routes"), dict):
        overrides["routes"] = {_route(key, routes): v for key, v in overrides["routes"].items()}
    try:
        return Config(**merge(written, overrides))
    except BadSetting as fault:
        source = f"{path} with its TWOPOOL_ overrides" if overrides else path
        raise ConfigError(f"{source}: {fault}") from None


def _route(key: str, routes: dict[str, Any]) -> str:
    """A variable's name has no case and no dashes."""
    for name in (key, *routes):
        if name in routes and name.lower().replace("-", "_") == key.replace("-", "_"):
            return name
    raise ConfigError(f"TWOPOOL_ROUTES__{key.upper()}: no such route; {suggest(key, routes)}")


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
        if len(text) <= LARGEST_FILE:
            return tomllib.loads(text)
        problem = "larger than 1 MiB"
    except FileNotFoundError:
        problem = "no such file; write one with `twopool init`, or name it with --config"
    except OSError as error:
        problem = str(error.strerror)
    except UnicodeDecodeError:
        problem = "not UTF-8; save it with that encoding"
    except ValueError as error:
        problem = f"not valid TOML: {error}"
    except RecursionError:
        problem = "nested too deeply"
    raise ConfigError(f"{path}: {problem}")


def _read_environment(kind: type[E], **flags: Any) -> E:
    try:
        return kind(**flags)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"TWOPOOL_{str(first['loc'][0]).upper()}: {first['msg']}"
    except UnicodeDecodeError:
        problem = ".env: not UTF-8; save it with that encoding"
    except (SettingsError, OSError) as error:
        problem = f"the environment or .env cannot be read: {error}"
    raise ConfigError(problem)
