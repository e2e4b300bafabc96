"""`twopool console`."""

import ipaddress
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from twopool.cli import logs
from twopool.cli.options import config_option, url_option
from twopool.config import load_settings
from twopool.errors import ConfigError, TwopoolError
from twopool.extras import needs_extra
from twopool.observe.address import Address

SHUTDOWN_SECONDS = 3  # for open requests; an action then gets as long as it needs to end in order


@click.command("console")
@click.option(
    "--http",
    metavar="[HOST:]PORT",
    default="127.0.0.1:8080",
    show_default=True,
    help="Where to listen.",
)
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@click.option(
    "--allow-host",
    "hosts",
    metavar="NAME",
    multiple=True,
    help="A name by which people reach it, besides localhost and IP addresses.",
)
@click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text]")
@config_option
@url_option
def command(
    http: str,
    read_only: bool,
    hosts: tuple[str, ...],
    log_format: str | None,
    config_path: Path | None,
    url: str | None,
) -> None:
    """Show the routes, messages and workers in a browser, and act on them there.

    On loopback it prints an address with a random token. Any other address needs
    TWOPOOL_CONSOLE_PASSWORD or TWOPOOL_CONSOLE_TOKEN to be set.
    """
    from twopool.console import Console

    with needs_extra("console", "the console"):
        import uvicorn

    address, settings = Address.parse(http), load_settings()
    token, password = (
        secret.get_secret_value() if secret else None
        for secret in (settings.console_token, settings.console_password)
    )
    family, where = _resolve(address)
    query = ""
    if not (token or password):
        if not ipaddress.ip_address(where[0]).is_loopback:
            raise ConfigError(
                f"other machines can reach {address.host}: set TWOPOOL_CONSOLE_PASSWORD or "
                "TWOPOOL_CONSOLE_TOKEN, or listen on 127.0.0.1"
            )
        token = secrets.token_urlsafe(24)
        query = f"?token={token}"
    host = f"[{address.host}]" if ":" in address.host else address.host
    console = Console(
        config_path,
        url=url,
        token=token,
        password=password,
        hosts=(host, *hosts),
        read_only=read_only,
    )
    try:
        listener = socket.create_server(where, family=family)
    except OSError as error:
        raise TwopoolError(f"cannot listen on {http}: {error.strerror}; try --http") from None
    logs.set_up(log_format, None)
    options = uvicorn.Config(
        console,
        log_config=None,
        log_level="warning",
        access_log=False,  # it would hold the token
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    click.echo(f"The console is at http://{host}:{address.port}/{query}")
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(options).run([listener])


def _resolve(address: Address) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    try:
        family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {address.host}: {error}") from None
    return family, where
