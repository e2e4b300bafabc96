"""Optional dependencies: what to say when one is missing."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import requires

from twopool.errors import ConfigError


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of an optional dependency, which `purpose` cannot do without."""
    try:
        yield
    except ImportError:
        command = shlex.join(["pip", "install", *_packages(extra)])
        raise ConfigError(f"{purpose} needs the {extra} extra: {command}") from None


def _packages(extra: str) -> list[str]:
    """Its own packages, since twopool cannot be installed by name."""
    lines = (line.partition(";") for line in requires("twopool") or [])
    return [package.strip() for package, _, marker in lines if extra in shlex.split(marker)]
