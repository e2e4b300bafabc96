"""Short cuts for the tests of operators' commands, which would be slow as processes alone."""

import asyncio
import sys

from click.testing import CliRunner

from twopool.broker.rabbit import Rabbit
from twopool.cli.main import main
from twopool.config import load_config, load_settings
from twopool.topology import plan


def twopool(*arguments, **options):
    """A command, in this process. The result has `exit_code`, `stdout` and `stderr`."""
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    print(done.stderr[-2000:], end="", file=sys.stderr)  # pytest shows it for a test that failed
    return done


def declare(*, ladder=False):
    """What ./twopool.toml needs. The ladder is most of the work, so it is left out unless asked."""

    async def declare():
        async with Rabbit(load_settings().urls).session("test") as session:
            for item in plan.everything(load_config()):
                if ladder or ".delay." not in repr(item):
                    await session.declare(item)

    asyncio.run(declare())
