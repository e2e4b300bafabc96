import errno
import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import jsonschema
import pytest
from click.testing import CliRunner

from tests.support.commands import ROOT
from twopool.cli.main import COMMANDS, main
from twopool.cli.output import safe
from twopool.config import Config, Route, load_config

MANUAL = (ROOT / "docs/reference/configuration.md").read_text()


def twopool(*arguments, env=None):
    return CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)


def test_help_lists_every_command_and_imports_no_heavy_library():
    script = """if True:
        import sys
        from twopool.cli.main import main
        main(["--help"], standalone_mode=False)
        assert not {"pydantic", "rich", "aio_pika"} & set(sys.modules)
    """
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(summary in shown for summary in COMMANDS.values())


def test_version():
    assert twopool("--version").stdout == f"twopool {version('twopool')}\n"


def test_an_unknown_command_is_bad_usage():
    result = twopool("declar")
    assert (result.exit_code, "No such command" in result.stderr) == (2, True)


@pytest.mark.parametrize(("typed", "offered"), [("dec", "declare"), ("declare --mi", "--migrate")])
def test_the_shell_completes_commands_and_their_options(cli, typed, offered):
    env = {
        "_TWOPOOL_COMPLETE": "bash_complete",
        "COMP_WORDS": f"twopool {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert cli(env=env).stdout == f"plain,{offered}\n"


def test_a_fault_is_one_line_with_its_escape_codes_shown(write):
    write("twopool.toml", 'namespace = "s"\n[routes.a]\n"\\u001b[2J\\n" = 1')
    result = twopool("export")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.count("\n") == 1
    assert r"\x1b[2J\n" in result.stderr


def test_a_full_disk_is_one_line():
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with patch("click.echo", side_effect=full):
        result = twopool("schema")
    assert (result.exit_code, result.stderr) == (1, f"Error: cannot write: {full.strerror}\n")


def test_text_keeps_its_letters_and_loses_its_control_characters():
    assert safe("é 日本 \x1b[31m\x9b\r\n\u202e\udcff") == r"é 日本 \x1b[31m\x9b\r\n\u202e\udcff"


def test_init_writes_a_file_whose_commented_settings_are_valid_too():
    assert twopool("init", "--namespace", "shop").exit_code == 0
    assert load_config().namespace == "shop"
    file = Path("twopool.toml")
    file.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", file.read_text()))
    assert load_config().route("prices").buffer.size == 500


@pytest.mark.parametrize("taken", ["twopool.toml", "handlers.py"])
def test_init_overwrites_nothing(write, taken):
    mine = write(taken, "mine")
    assert twopool("init").exit_code == 2
    assert (list(Path.cwd().iterdir()), mine.read_text()) == ([mine], "mine")


def test_the_schema_takes_real_files_and_refuses_typos():
    schema = jsonschema.Draft202012Validator(json.loads(twopool("schema").stdout))
    schema.check_schema(schema.schema)
    texts = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
    texts += [file.read_text() for file in ROOT.glob("topology/*/twopool.toml")]
    for table in map(tomllib.loads, texts):
        assert Config(**table).routes
        schema.validate(table)
    for route in ({"timout": 1}, {"timeout": "soon"}, {"kind": "x"}, {"breaker": True}):
        assert not schema.is_valid({"namespace": "s", "routes": {"a": route}})


def test_the_manual_lists_every_route_setting():
    route = Route(breaker={}, buffer={}, dedup={}, group={}, limit={"concurrency": 1})
    for key, value in route:
        for name in [f"{key}.{inner}" for inner in getattr(type(value), "model_fields", ())] or [
            key
        ]:
            assert f"| `{name}` |" in MANUAL


def test_the_picture_shows_each_route_and_keeps_markup_out_of_its_labels(write):
    write(
        "twopool.toml",
        """
        namespace = "shop"
        [routes.end]
        primary.demote_after = "30s"
        bind = [{ exchange = "events", key = 'a.#"<b>' }]
        """,
    )
    lines = [line.strip() for line in twopool("export", "--format", "mermaid").stdout.splitlines()]
    assert lines[0] == "flowchart LR"
    assert 'primary0[("shop.end.primary")]' in lines
    assert 'primary0 -- "after 30s" --> dlx' in lines
    assert 'source0 -- "a.#35;#34;#60;b#62;" --> primary0' in lines
