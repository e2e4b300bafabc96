"""`twopool run`."""

import os
from functools import partial
from pathlib import Path

import click

from twopool.app import App
from twopool.cli import logs
from twopool.cli.options import config_option, url_option
from twopool.cli.target import load_app
from twopool.config import load_config, parse_duration
from twopool.executors.application import Application
from twopool.headers import POOLS, QueueRole
from twopool.observe.address import Address
from twopool.worker.standalone import Standalone
from twopool.worker.worker import Options


@click.command("run")
@click.argument("target", metavar="MODULE:APP")
@click.option("--pool", type=click.Choice(["primary", "secondary"]), help="Run only this pool.")
@click.option("--route", "routes", metavar="ROUTE", multiple=True, help="Run only these routes.")
@click.option("--primary", type=int, metavar="N", help="Slots in each primary pool.")
@click.option("--secondary", type=int, metavar="N", help="Slots in each secondary pool.")
@click.option(
    "--processes",
    type=click.IntRange(0, 256),
    metavar="N",
    default=1,
    show_default=True,
    help="Handler processes for the primary pool. 0 runs handlers in the main process.",
)
@click.option("--http", metavar="[HOST:]PORT", help="Serve /metrics, /healthz and /readyz.")
@click.option(
    "--grace",
    metavar="DURATION",
    default="25s",
    show_default=True,
    help="Time to finish when stopped.",
)
@click.option("--no-declare", is_flag=True, help="Neither declare nor repair the topology.")
@click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text]")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    help="[default: info]",
)
@config_option
@url_option
def command(
    target: str,
    pool: str | None,
    routes: tuple[str, ...],
    primary: int | None,
    secondary: int | None,
    processes: int,
    http: str | None,
    grace: str,
    no_declare: bool,
    log_format: str | None,
    log_level: str | None,
    config_path: Path | None,
    url: str | None,
) -> None:
    """Run the worker for the App named APP in MODULE. It declares what is missing first.

    MODULE is installed, or under the working folder. APP is `app` unless given.
    """
    pools = (QueueRole(pool),) if pool else POOLS
    options = Options(pools, parse_duration(grace), not no_declare, max(processes, 1))
    set_up_log = partial(logs.set_up, log_format, log_level)

    def load() -> Application:
        app = _load(target, config_path, url)
        config = load_config(config_path) if config_path else app.config
        app.configure(config.with_concurrency(primary, secondary), url)
        set_up_log()
        return app.application(routes)

    standalone = Standalone(load, options, None if http is None else Address.parse(http))
    if processes:
        standalone.run_with_processes(set_up_log)
    else:
        standalone.run_in_this_process()


def _load(target: str, config_path: Path | None, url: str | None) -> App:
    # The module reads these as it is imported.
    flags = {"TWOPOOL_CONFIG": config_path, "TWOPOOL_URL": url}
    os.environ.update({name: str(value) for name, value in flags.items() if value})
    return load_app(target)
