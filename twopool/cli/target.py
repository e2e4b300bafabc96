"""Finding the user's `App` from `MODULE:APP`."""

import importlib
import os
import sys
import traceback

from twopool.app import App
from twopool.errors import ConfigError, TwopoolError


def load_app(target: str) -> App:
    module_name, _, name = target.partition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except TwopoolError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}{_where(error)}"
        raise ConfigError(f"cannot import {module_name}: {cause}") from None
    app = getattr(module, name or "app", None)
    if not isinstance(app, App):
        raise ConfigError(f"module {module_name} has no twopool App named {name or 'app'!r}")
    return app


def _where(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return "" if "importlib" in frame.filename else f" ({frame.filename}, line {frame.lineno})"
