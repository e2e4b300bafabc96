"""Where to serve metrics and health."""

import re
from typing import NamedTuple, Self

from twopool.errors import ConfigError

_ADDRESS = re.compile(r"(?:(?:\[([\w:.%]+)\]|([\w.-]*)):)?([0-9]{1,5})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, written: str | int) -> Self:
        """From `[HOST:]PORT`. With no host, only this machine can reach it."""
        match = _ADDRESS.fullmatch(str(written))
        if not match or not 0 < int(match[3]) < 2**16:
            advice = "write PORT or HOST:PORT, such as 9100 or 0.0.0.0:9100"
            raise ConfigError(f"cannot serve HTTP on {str(written)[:80]!r}: {advice}")
        return cls(match[1] or match[2] or "127.0.0.1", int(match[3]))
