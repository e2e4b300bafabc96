"""Reading `twopool.toml`, within limits that keep the time and the memory in step with its size."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from twopool.errors import ConfigError

LARGEST_FILE = 2**20
DEEPEST = 16
MOST_INHERITED = 200_000  # every route gets its own copy of `[defaults]`

_TOO_DEEP = f"nested too deeply; the limit is {DEEPEST} levels"

# Each closing quote is optional, so that an unclosed string is read only once.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{DEEPEST}}}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return _parse(file.read(LARGEST_FILE + 1))
    except FileNotFoundError:
        problem = "no such file; write one with `twopool init`, or name it with --config"
    except OSError as error:
        problem = str(error.strerror)
    except UnicodeDecodeError:
        problem = "not UTF-8; save it with that encoding"
    except ConfigError as error:
        problem = str(error)
    except ValueError as error:
        problem = f"not valid TOML: {error}"
    except RecursionError:
        problem = _TOO_DEEP
    raise ConfigError(f"{path}: {problem}")


def _parse(text: str) -> dict[str, Any]:
    if len(text) > LARGEST_FILE:
        raise ConfigError("larger than 1 MiB")
    # tomllib needs memory in the square of the number of a key's dots, so look for them first.
    if _LONG_KEY.search(_STRING_OR_COMMENT.sub("s", text)):
        raise ConfigError(f"a key is {_TOO_DEEP}")
    try:
        written = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{error}{_odd_character(text, str(error))}") from None
    _count_values(written)
    routes = written.get("routes")
    copies = len(routes) if isinstance(routes, dict) else 0
    if copies * _count_values(written.get("defaults")) > MOST_INHERITED:
        raise ConfigError(f"its routes inherit over {MOST_INHERITED:,} values from [defaults]")
    return written


def _odd_character(text: str, error: str) -> str:
    """Text pasted from a web page has spaces and quotes that only look like the plain ones."""
    if place := re.search(r"line (\d+), column (\d+)", error):
        line, column = map(int, place.groups())
        character = text.split("\n")[line - 1][column - 1 : column]
        if character == "`" or not character.isascii():
            return f"; there is a {unicodedata.name(character, 'hidden character').lower()} there"
    return ""


def _count_values(value: object, depth: int = 0) -> int:
    if depth > DEEPEST:
        raise ConfigError(_TOO_DEEP)
    if isinstance(value, int) and value.bit_length() > 64:
        raise ConfigError("a number has more than 64 bits")
    if isinstance(value, dict):
        value = list(value.values())
    inside = value if isinstance(value, list) else ()
    return 1 + sum(_count_values(each, depth + 1) for each in inside)
