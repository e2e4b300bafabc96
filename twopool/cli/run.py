"""`twopool run`."""

import logging
import os
from functools import partial
from pathlib import Path

import click

from twopool.cli.options import config_option, url_option
from twopool.cli.target import load_app
from twopool.config import load_config, parse_duration
from twopool.notes import Place
from twopool.runtime.standalone import run_until_signalled
from twopool.runtime.worker import POOLS, Options


@click.command("run")
@click.argument("target", metavar="MODULE:APP")
@click.option("--pool", type=click.Choice(["primary", "secondary"]), help="Run only this pool.")
@click.option("--route", "routes", metavar="ROUTE", multiple=True, help="Run only these routes.")
@click.option("--primary", type=int, metavar="N", help="Slots in each primary pool.")
@click.option("--secondary", type=int, metavar="N", help="Slots in each secondary pool.")
@click.option("--grace", default="25s", show_default=True, help="Time to finish when stopped.")
@click.option("--no-declare", is_flag=True, help="Neither declare nor repair the topology.")
@config_option
@url_option
def command(
    target: str,
    pool: str | None,
    routes: tuple[str, ...],
    primary: int | None,
    secondary: int | None,
    grace: str,
    no_declare: bool,
    config_path: Path | None,
    url: str | None,
) -> None:
    """Run the worker for the App named APP in MODULE. It declares what is missing first."""
    options = Options((Place(pool),) if pool else POOLS, parse_duration(grace), not no_declare)
    # The module reads these as it is imported.
    flags = {"TWOPOOL_CONFIG": config_path, "TWOPOOL_URL": url}
    os.environ.update({name: str(value) for name, value in flags.items() if value})
    app = load_app(target)
    config = load_config(config_path) if config_path else app.config
    app.configure(config.with_concurrency(primary, secondary), url)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run_until_signalled(partial(app.worker, routes, options), app.serve, options.grace)
