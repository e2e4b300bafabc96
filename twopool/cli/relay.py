"""`twopool relay`."""

import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

import click

from twopool.broker.blocking_sender import BlockingSender
from twopool.cli import logs
from twopool.cli.options import config_option, url_option
from twopool.cli.target import load_target
from twopool.config import Config, load_config, load_settings, parse_duration
from twopool.errors import ConfigError
from twopool.observe.address import Address
from twopool.observe.server import serving
from twopool.outbox import metrics
from twopool.outbox.relay import Relay
from twopool.outbox.table import Table

F = TypeVar("F", bound=Callable[..., Any])

CONFIRM_SECONDS = 5

_OPTIONS = [
    click.option(
        "--poll",
        metavar="DURATION",
        default="10ms",
        show_default=True,
        help="The pause after finding no rows.",
    ),
    click.option("--http", metavar="[HOST:]PORT", help="Serve /metrics, /healthz and /readyz."),
    click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text]"),
    config_option,
    url_option,
]


def relay_options(function: F) -> F:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


@click.command("relay")
@click.argument("target", metavar="MODULE:OUTBOX")
@relay_options
def command(target: str, config_path: Path | None, **options: Any) -> None:
    """Publish the committed rows of the Outbox named OUTBOX in MODULE. Several relays may run.

    The database is the SQLAlchemy URL in TWOPOOL_OUTBOX_URL. OUTBOX is `outbox` unless given.
    """
    from twopool.outbox import Outbox

    outbox = load_target(target, Outbox, "outbox")
    settings = load_settings(config=config_path)
    if settings.outbox_url is None:
        raise ConfigError("set TWOPOOL_OUTBOX_URL to the database's SQLAlchemy URL")
    is_named = "config" in settings.model_fields_set
    needs_config = not outbox.namespace or is_named or settings.config.exists()
    config = load_config(config_path) if needs_config else None
    outbox.lend(settings.outbox_url.get_secret_value(), lambda table: run(table, config, **options))


def run(
    table: Table,
    config: Config | None,
    *,
    poll: str,
    http: str | None,
    log_format: str | None,
    url: str | None,
) -> None:
    """Until SIGTERM or Ctrl-C, which let the batch in hand finish."""
    pause = parse_duration(poll)
    if not 0 < pause <= 10:
        raise ConfigError(f"--poll {poll}: choose from 1ms to 10s")
    logs.set_up(log_format, None)
    signals: list[int] = []
    with ExitStack() as stack:
        urls = load_settings(url=url).urls
        sender = BlockingSender(urls, "relay", CONFIRM_SECONDS, resend_nacked=False)
        relay = Relay(table, stack.enter_context(closing(sender)), config, pause)
        if http is not None:
            metrics.register()
            stack.enter_context(serving(Address.parse(http), relay.report))

        def stop(number: int, _: object) -> None:
            signals.append(number)
            signal.signal(number, signal.SIG_DFL)  # a second one does not wait

        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, stop))
        relay.run(lambda: bool(signals))
