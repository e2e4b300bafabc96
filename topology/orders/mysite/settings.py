import os
from pathlib import Path

BASE_DIR = Path(__file__).resolve().parents[1]
SECRET_KEY = "only for this example"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "mysite.urls"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = ["twopool.django", "shop"]
TASKS = {"default": {"BACKEND": "twopool.django.backend.TaskBackend"}}

if name := os.environ.get("PGDATABASE"):  # with PGHOST, PGUSER and PGPASSWORD
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "CONN_MAX_AGE": 60}
else:
    database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / "db.sqlite3",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},  # the relay and the worker write too
    }
DATABASES = {"default": database | {"CONN_HEALTH_CHECKS": True}}
