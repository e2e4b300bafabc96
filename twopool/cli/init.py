"""`twopool init`."""

import shlex
from importlib.resources import files
from pathlib import Path

import click

from twopool.cli.options import config_option
from twopool.cli.output import safe
from twopool.config import Config, load_settings
from twopool.errors import ConfigError, TwopoolError


@click.command("init")
@click.option("--namespace", default="app", show_default=True, help="The start of every name.")
@config_option
def command(namespace: str, config_path: Path | None) -> None:
    """Write a commented twopool.toml, and handlers.py beside it. Nothing is overwritten."""
    Config(namespace=namespace, routes={"emails": {}})  # refuses a bad name
    path = load_settings(config=config_path).config
    starter = files("twopool.cli") / "starter"
    texts = {
        path: (starter / "twopool.toml").read_text().replace("NAMESPACE", namespace),
        path.parent / "handlers.py": (starter / "handlers.py.txt").read_text(),
    }
    if taken := [file for file in texts if file.exists()]:
        raise ConfigError(f"{taken[0]} exists already, so nothing was written")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for file, text in texts.items():
            file.write_text(text)
    except OSError as error:
        raise TwopoolError(f"cannot write {error.filename}: {error.strerror}") from None
    click.echo(safe(f"Wrote {' and '.join(map(str, texts))}. In that folder, with a broker up:"))
    flag = "" if path.name == "twopool.toml" else f" --config {shlex.quote(path.name)}"
    click.echo(f"  twopool run handlers:app{flag}")
    click.echo(f"""  twopool publish emails '{{"to": "ada@example.com"}}'{flag}""")
