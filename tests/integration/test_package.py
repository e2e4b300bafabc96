"""The package as users get it: installed outside the checkout, with no extras."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import eventually
from tests.support.commands import ROOT

TYPED_SERVICE = """
    from typing import Any, assert_type

    from pydantic import BaseModel

    from twopool import App, Message
    from twopool.testing import Harness

    app = App()

    class Email(BaseModel):
        to: str

    @app.handler("emails")
    async def send(message: Message[Email]) -> None:
        assert_type(message.data, Email)
        assert_type(message.attempt, int)
        if message.pool == "primary" or message.pool != "secondary":
            await app.publish("emails", message.data, delay=30)
        print(message.data.cc)  # wrong
        await app.publish("emails", message.data, pool="third")  # wrong

    @app.batch("prices")
    def reprice(batch: list[Message[int]], bare: Message | None = None) -> None:
        assert_type(batch[0].data, int)
        if bare:
            assert_type(bare.data, Any)

    with Harness(app) as harness:
        assert_type(harness.runs[0].at, float)
    """


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


def install(requirement, folder):
    """Returns the `bin` of a new environment."""
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, "-c", ROOT / "constraints.txt", requirement)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT)
    return install(*folder.glob("*.whl"), folder / "venv")


@pytest.fixture
def git_url(tmp_path_factory):
    """From a repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("git")
    shutil.copytree(ROOT / "twopool", folder / "source" / "twopool")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder / "source")
    git = [
        "git",
        "-C",
        folder / "source",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *step, env={"PATH": os.environ["PATH"]})
    return install(f"git+{(folder / 'source').as_uri()}", folder / "venv")


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_installed_copy_runs_the_starter_on_its_own_broker(source, request, spawn, monkeypatch):
    twopool = request.getfixturevalue(source) / "twopool"
    if not os.environ.get("TWOPOOL_TEST_BROKER", "/").startswith(("/", ".")):
        uv("pip", "install", "--python", twopool.with_name("python"), "testcontainers")
    broker = spawn("broker", "--json", program=twopool)
    assert run(twopool, "--version").startswith("twopool ")
    run(twopool, "init")
    eventually(lambda: "is running" in broker.output or not broker.alive, timeout=150)
    facts = next(line for line in broker.output.splitlines() if line.startswith("{"))
    monkeypatch.setenv("TWOPOOL_URL", json.loads(facts)["url"])
    worker = spawn("run", "handlers:app", program=twopool)
    worker.wait_for("ready")
    run(twopool, "declare")
    run(twopool, "publish", "emails", '{"to": "ada@example.com"}')

    worker.wait_for("sending to 'ada@example.com', attempt 1")
    assert (worker.stop(), broker.stop()) == (0, 0)


def test_the_wheel_has_every_file_of_the_package_and_no_other(wheel):
    def files(folder):
        found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        return {str(path) for path in found if "__pycache__" not in path.parts}

    (installed,) = wheel.parent.glob("lib/*/site-packages/twopool")
    assert files(installed) == files(ROOT / "twopool")
    assert {"py.typed", "fleet/dedup.lua", "cli/starter/twopool.toml"} <= files(installed)
    (record,) = installed.parent.glob("twopool-*/RECORD")
    tops = {line.split("/")[0] for line in record.read_text().splitlines()}
    assert tops == {"..", "twopool", record.parent.name}


def test_a_missing_extra_is_one_line_with_its_install_command(wheel, spawn, free_port):
    run(wheel / "twopool", "init")
    nowhere = f"127.0.0.1:{free_port}"
    env = {"TWOPOOL_URL": f"amqp://{nowhere}/", "TWOPOOL_DEDUP_URL": f"redis://{nowhere}/"}
    worker = spawn("run", "handlers:app", program=wheel / "twopool", env=env)

    assert worker.wait() == 2
    (line,) = worker.output.splitlines()
    assert "needs the redis extra: pip install 'redis[hiredis]>=" in line


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("de", "declare"), ("run --pool s", "secondary"), ("parked rep", "replay")],
)
def test_bash_completes_commands_and_options(wheel, typed, offered):
    script = f"""
        eval "$(_TWOPOOL_COMPLETE=bash_source twopool)"
        COMP_WORDS=(twopool {typed}) COMP_CWORD={len(typed.split())}
        _twopool_completion twopool
        echo "${{COMPREPLY[@]}}"
        """
    env = os.environ | {"PATH": f"{wheel}{os.pathsep}{os.environ['PATH']}"}
    assert run("bash", "-c", script, env=env).split() == [offered]


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict", "--python-executable"], ["pyright", "--pythonpath"]],
    ids=lambda checker: checker[0],
)
def test_type_checkers_accept_right_code_and_find_the_wrong(wheel, write, checker):
    file = write("service.py", TYPED_SERVICE)
    write("pyrightconfig.json", '{"typeCheckingMode": "strict"}')
    command = [sys.executable, "-m", *checker, wheel / "python", file]
    env = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it looks for a newer release
    report = subprocess.run(command, capture_output=True, text=True, env=env).stdout

    found = {int(line.split(":")[1]) for line in report.splitlines() if " error: " in line}
    lines = enumerate(file.read_text().splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, report


def test_the_wheel_has_the_consoles_files_and_names_the_extra_that_it_needs(wheel):
    def files(folder):
        return {file.relative_to(folder) for file in folder.glob("[st]*/**/*") if file.is_file()}

    [installed] = wheel.parent.glob("lib/*/site-packages/twopool/console")
    assert files(installed) == files(ROOT / "twopool" / "console") != set()
    done = subprocess.run([wheel / "twopool", "console"], capture_output=True, text=True)
    assert (done.returncode, "needs the console extra" in done.stderr) == (2, True)
