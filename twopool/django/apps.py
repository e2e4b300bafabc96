"""What Django runs when "twopool.django" is installed."""

from django.apps import AppConfig
from django.core import checks

from twopool import run_scope
from twopool.django import conf, connections
from twopool.errors import ConfigError


class TwopoolConfig(AppConfig):
    name = "twopool.django"
    label = "twopool"
    verbose_name = "twopool"

    def ready(self) -> None:
        run_scope.current = run_scope.RunScope(connections.in_thread, connections.in_task)
        checks.register(_check_config)


def _check_config(**_: object) -> list[checks.CheckMessage]:
    try:
        conf.config()
    except ConfigError as error:
        return [checks.Error(str(error), id="twopool.E001")]
    return []
