"""The manual's code blocks. As a script, it runs one page's Python in the current folder.

Python blocks run in order, in one namespace. One that starts with a comment such as `# app.py` is
saved under that name and imported. The latest TOML block is the `twopool.toml`. A word after the
language, as in `python fragment` or `toml other`, keeps a block from being run.
"""

import ast
import asyncio
import importlib
import re
import sys
import textwrap
import tomllib
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest

from twopool.broker.rabbit import Rabbit
from twopool.config import load_config, load_settings
from twopool.topology.declare import NotReady, ensure_route, ensure_shared
from twopool.topology.names import Names

FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
USUAL_ROUTES = '\n[routes.emails]\n[routes.prices]\nkind = "reference"\n'


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    @property
    def file(self):
        found = re.match(r"# ([\w/]+\.py)\n", self.text)
        return found and Path(found[1])

    def compile(self):
        source = "\n" * self.line + self.text  # so that a traceback points into the page
        return compile(source, self.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    def save(self):
        if self.language == "toml":
            save_config(self.text)
        elif self.file:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.file.write_text(self.text)


def blocks(page, *languages):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[2], textwrap.dedent(found[3]))
        for found in FENCE.finditer(text)
        if found[2] in languages
    ]


def save_config(text):
    written = tomllib.loads(text)
    head = "" if "namespace" in written else 'namespace = "shop"\n'
    Path("twopool.toml").write_text(head + text + ("" if "routes" in written else USUAL_ROUTES))


async def declare(config):
    names = Names(config.namespace)
    async with Rabbit(load_settings().urls).session("docs") as session:
        await ensure_shared(session, names)
        for name, route in config.routes.items():
            with suppress(NotReady):
                await ensure_route(session, names, name, route)


def run_block(block, module, runner):
    if block.file:
        importlib.invalidate_caches()
        name = ".".join(block.file.with_suffix("").parts)
        sys.modules.pop(name, None)
        importlib.import_module(name)
    elif awaitable := eval(block.compile(), vars(module)):
        runner.run(awaitable)


def run_page(page):
    sys.path[0] = str(Path.cwd())
    sys.dont_write_bytecode = True  # a page may save one file twice within a second
    module = sys.modules["test_page"] = ModuleType("test_page")
    module.__file__ = str(Path("test_page.py").absolute())
    save_config("")
    declared = None
    with asyncio.Runner() as runner:
        for block in blocks(page, "python", "toml"):
            block.save()
            if block.language == "python":
                if (config := load_config()) != declared:
                    runner.run(declare(declared := config))
                run_block(block, module, runner)
    if any(re.search(r"^(async )?def test_", b.text, re.M) for b in blocks(page, "python")):
        Path(module.__file__).touch()
        sys.exit(pytest.main(["-q", "-o", "asyncio_mode=auto"]))


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
