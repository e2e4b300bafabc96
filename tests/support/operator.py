"""An operator's view of a namespace, inside an async test."""

from twopool.cli.progress import Steps
from twopool.operate.live import open_namespace


def operator(app):
    return open_namespace(app.settings, app.config, Steps())
