"""`twopool analyze`."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import click

from twopool.analyze import trace as traces
from twopool.analyze.advice import LARGEST_COST, Question
from twopool.analyze.capture import Subject, capture
from twopool.analyze.options import duration_up_to, key_sources
from twopool.analyze.report import Report
from twopool.cli import analyze_output
from twopool.cli.options import config_option, json_option, url_option
from twopool.cli.output import print_json, safe
from twopool.cli.progress import Steps
from twopool.collector import skip_last_collection
from twopool.config import Bind, Kind, load_config, load_settings, parse_duration
from twopool.errors import ConfigError, TwopoolError
from twopool.extras import needs_extra

_FILE = click.Path(dir_okay=False, path_type=Path)
_SOURCES = "body, message_id, exchange, routing_key, header:NAME or json:PATH"


@click.command("analyze")
@click.argument("route", required=False)
@click.option("--exchange", metavar="NAME", help="Listen to any exchange, instead of a route.")
@click.option("--key", metavar="PATTERN", help="The binding key on that exchange.  [default: #]")
@click.option("--for", "span", metavar="DURATION", help="How long to listen.  [default: 60s]")
@click.option("--by", metavar="SOURCE", multiple=True, help=f"What makes a copy: {_SOURCES}.")
@click.option("--from", "saved", type=_FILE, help="Read a saved trace, instead of listening.")
@click.option("--save", type=_FILE, help="Write the trace: times, hashes and sizes only.")
@click.option("--kind", type=click.Choice([*map(str, Kind)]), help="What a message means.")
@click.option("--cost", metavar="DURATION", help="How long one call of the handler takes.")
@click.option("--batch", is_flag=True, help="The handler takes batches; --cost is for a batch.")
@click.option(
    "--max-delay",
    metavar="DURATION",
    default="1s",
    show_default=True,
    help="The longest wait to advise.",
)
@click.option("--plot", type=_FILE, help="Draw it, as .svg or .png.")
@config_option
@url_option
@json_option
def command(
    route: str | None,
    exchange: str | None,
    key: str | None,
    span: str | None,
    by: tuple[str, ...],
    saved: Path | None,
    save: Path | None,
    kind: str | None,
    cost: str | None,
    batch: bool,
    max_delay: str,
    plot: Path | None,
    config_path: Path | None,
    url: str | None,
    as_json: bool,
) -> None:
    """Measure how much of a stream is repeated work, and recommend settings.

    It listens on a temporary queue of its own, and takes no message from anyone.
    """
    if sum(source is not None for source in (route, exchange, saved)) != 1:
        raise click.UsageError("give one of ROUTE, --exchange and --from")
    if key is not None and exchange is None:
        raise click.UsageError(
            "--key is a binding key, for --exchange; --by says what makes a copy"
        )
    if saved and (by or span):
        raise click.UsageError("--by and --for were fixed when the trace was recorded")
    question = Question(
        Kind(kind) if kind else None,
        None if cost is None else duration_up_to("--cost", cost, LARGEST_COST),
        batch,
        parse_duration(max_delay),
    )
    _check_outputs(save, plot)
    skip_last_collection()
    if saved:
        trace = traces.load(saved)
    else:
        seconds = duration_up_to("--for", span or "60s", traces.LONGEST_SECONDS)
        sources = key_sources("--by", by)
        if route is not None:
            subject = Subject.route(load_config(config_path), route, question.kind, sources)
        else:
            bind = Bind(exchange=str(exchange), key="#" if key is None else key)
            subject = Subject.exchange(bind, question.kind, sources)
        trace = asyncio.run(capture(load_settings(url=url), subject, seconds, Steps()))
    if save:
        with _writing(save):
            traces.save(trace, save)
    report = Report.of(trace, question, Steps())
    if as_json:
        print_json(report.as_json())
    else:
        analyze_output.show_report(report)
    if plot:
        from twopool.analyze.plot import draw

        with _writing(plot):
            draw(report, safe(trace.heading.source), plot)


def _check_outputs(save: Path | None, plot: Path | None) -> None:
    """Now, and not after a minute of listening."""
    if plot and plot.suffix.lower() not in (".svg", ".png"):
        raise ConfigError(f"--plot {plot}: the name should end in .svg or .png")
    if plot:
        with needs_extra("plot", "--plot"):
            import_module("matplotlib")
    for path in filter(None, (save, plot)):
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"cannot write {path}: its folder is missing, or is not yours")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TwopoolError(f"cannot write {path}: {error.strerror}") from None
