"""Routes with `format = "celery"`, which run Celery's task messages. Celery is not imported."""
