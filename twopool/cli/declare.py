"""`twopool declare`."""

from pathlib import Path

import click

from twopool.cli import changes
from twopool.cli.live import on_broker
from twopool.cli.options import config_option, json_option, url_option
from twopool.cli.output import print_json
from twopool.config import load_config, load_settings
from twopool.errors import TopologyError
from twopool.operate.live import LiveNamespace
from twopool.operate.reconcile import Adoption, Outcome, reconcile


@click.command("declare")
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@click.option("--check", is_flag=True, help="Like --dry-run, and exit 3 on any difference.")
@click.option(
    "--migrate",
    is_flag=True,
    help="Also replace queues whose arguments changed, and remove stale bindings and the empty "
    "queues of removed routes. Producers may go on, unless they publish to a queue by its name.",
)
@click.option("--adopt", metavar="QUEUE", help="Take over this queue's bindings and backlog.")
@click.option("--route", metavar="ROUTE", help="The route that adopts.")
@config_option
@url_option
@json_option
def command(
    dry_run: bool,
    check: bool,
    migrate: bool,
    adopt: str | None,
    route: str | None,
    config_path: Path | None,
    url: str | None,
    as_json: bool,
) -> None:
    """Create the exchanges, queues and bindings that the routes need."""
    if bool(adopt) != bool(route):
        raise click.UsageError("--adopt and --route go together")
    if adopt and (dry_run or check):
        raise click.UsageError("--adopt has no preview: it refuses before it changes anything")
    settings, config = load_settings(url=url), load_config(config_path)
    adoption = Adoption(adopt, route) if adopt and route else None
    if adoption:
        config.route(adoption.route)
    looking = dry_run or check

    async def run(live: LiveNamespace) -> Outcome:
        if looking:
            return Outcome(await live.survey())
        return await reconcile(live, migrating=migrate, adoption=adoption)

    outcome = on_broker(settings, config, run)
    if as_json:
        print_json(changes.as_json(config, outcome))
    else:
        changes.show(config, outcome, looking=looking, adopted=adopt)
    if check and outcome.drift.changes():
        raise TopologyError("the broker's topology differs from the configuration")
    if not looking and outcome.drift.awaited:
        missing = ", ".join(outcome.drift.awaited)
        raise TopologyError(f"a route binds an exchange that does not exist yet: {missing}")
