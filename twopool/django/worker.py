"""What `manage.py twopool run` runs: `twopool run twopool.django.worker`."""

import django
from django.apps import apps
from django.db import connections

if not apps.ready:
    django.setup()

from twopool.django.project import app

app.discover()
connections.close_all()  # handler processes are forks of this one

__all__ = ["app"]
