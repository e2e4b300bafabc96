"""The manual's code runs, its commands exist, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
import tomllib

import click
import pytest

from tests.support import docs, eventually
from tests.support.commands import ROOT
from tests.support.docs import blocks
from twopool.cli.main import main
from twopool.config import load_config

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "topology" / "README.md", *sorted(DOCS.rglob("*.md"))]


def pages_with(*languages):
    pages = [page for page in PAGES if not languages or blocks(page, *languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def commands(page):
    """The arguments of each `twopool` command in the page's shell blocks."""
    text = "".join(block.text for block in blocks(page, "sh", "console")).replace("\\\n", " ")
    for line in re.findall(r"(?:^\$? *|[|&] |\w=\S+ )twopool (.*)", text, re.MULTILINE):
        words = shlex.split(line, comments=True)
        ends = [at for at, word in enumerate(words) if re.fullmatch(r"[|&;]+|2?[<>].*", word)]
        yield words[: min(ends, default=None)]


def parse(command, words):
    context = click.Context(command, help_option_names=["-h", "--help"])
    _, rest, _ = command.make_parser(context).parse_args(list(words))
    if rest:
        assert isinstance(command, click.Group), f"{command.name} does not take {rest}"
        parse(*command.resolve_command(context, rest)[1:])


def prose(page):
    return docs.FENCE.sub("", page.read_text())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pages_with("python")
def test_python_runs(page, url):
    done = subprocess.run(
        [sys.executable, "-P", docs.__file__, page], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pages_with("toml", "toml other", "python fragment")
def test_toml_is_valid_and_fragments_compile(page):
    for block in blocks(page, "toml"):
        block.save()
        assert load_config().routes
    for block in blocks(page, "toml other"):
        assert tomllib.loads(block.text)
    for block in blocks(page, "python fragment"):
        assert block.compile()


@pages_with("sh", "console")
def test_commands_and_their_options_exist(page):
    for words in commands(page):
        parse(main, words)


@pages_with()
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pages_with()
def test_no_page_is_long(page):
    assert len(re.findall(r"\S*\w\S*", page.read_text())) <= 2500


def test_the_index_lists_every_page():
    index = (DOCS / "README.md").read_text()
    pages = {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")}
    assert {page for page in pages if f"]({page})" not in index} == {"README.md"}


def test_the_quick_start_does_what_it_says(client, cli, spawn):
    page = DOCS / "guides" / "quickstart.md"
    for words in commands(page):
        if words[0] == "run":
            for block in blocks(page, "python", "toml"):
                block.save()
            worker = spawn(*words)
            worker.wait_for("ready")
        elif words[0] != "broker":
            if words[0] == "parked":
                eventually(lambda: client.count("shop.emails.parked"))
            assert cli(*words).returncode == 0, words
    for block in blocks(page, "text"):
        for line in block.text.splitlines():
            worker.wait_for(line)
