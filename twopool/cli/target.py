"""Finding the user's `App` from `MODULE:APP`."""

import importlib
import os
import sys
import traceback
from types import ModuleType
from typing import TypeVar

from twopool.app import App
from twopool.errors import ConfigError, TwopoolError

T = TypeVar("T")


def load_app(target: str) -> App:
    return load_target(target, App, "app")


def load_target(target: str, kind: type[T], default: str) -> T:
    path, _, name = target.partition(":")
    module, name = _import(_module_name(path)), name or default
    found = getattr(module, name, None)
    if not isinstance(found, kind):
        others = [key for key, value in vars(module).items() if isinstance(value, kind)]
        hint = f"; did you mean {others[0]!r}?" if others else ""
        wanted = f"twopool {kind.__name__} named {name!r}"
        raise ConfigError(f"module {module.__name__} has no {wanted}{hint}")
    return found


def _module_name(path: str) -> str:
    name = path.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(name.split(".")):
        raise ConfigError(
            f"cannot import {path!r}: name a module that is installed or under the working folder, "
            "as in handlers:app"
        )
    return name


def _import(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except TwopoolError:
        raise
    except Exception as error:
        raise ConfigError(f"cannot import {name}: {_cause(name, error)}") from None


def _cause(name: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
        return f"it is neither installed nor in the working folder, {os.getcwd()}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if "importlib" in frame.filename else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{where}"
