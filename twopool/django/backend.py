"""A backend for Django's tasks API. A queue is a route, and a task is enqueued in the outbox."""

import os
import socket
import sys
import traceback
from collections.abc import AsyncGenerator, Collection, Coroutine, Generator, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from importlib import import_module
from typing import TYPE_CHECKING, Any

import django
from django.apps import apps
from django.conf import settings
from django.core import checks
from django.utils import timezone
from django.utils.crypto import get_random_string
from pydantic import BaseModel

from twopool.config import Config
from twopool.django import conf
from twopool.django.outbox import publish
from twopool.errors import ConfigError, Park
from twopool.message import Message

# Django has the API from 6.0. The django-tasks package brings it to earlier ones.
if TYPE_CHECKING or django.VERSION < (6,) or "django_tasks" in settings.INSTALLED_APPS:
    from django_tasks import signals, task_backends
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
else:
    from django.tasks import signals, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus


class TaskCall(BaseModel):
    """A task's message. It is a stored format."""

    task: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    backend: str = "default"
    queue: str | None = None
    enqueued_at: datetime | None = None
    run_after: datetime | None = None


class TaskBackend(BaseTaskBackend):
    """It keeps no results, and a route has no priorities."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = False
    supports_priority = False

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        result = _result(task, get_random_string(32), self.alias, args, kwargs, timezone.now())
        call = {
            "task": task.module_path,
            "args": result.args,
            "kwargs": result.kwargs,
            "backend": self.alias,
            "queue": task.queue_name,
            "enqueued_at": result.enqueued_at,
            "run_after": task.run_after,
        }
        at = task.run_after
        if at is not None and timezone.is_naive(at):  # as it is without USE_TZ
            at = timezone.make_aware(at)
        using = self.options.get("database")
        publish(
            task.queue_name, call, using=using, at=at, message_id=result.id, type=call["task"][:255]
        )
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def check(self, **kwargs: Any) -> Iterable[checks.CheckMessage]:
        with suppress(ConfigError):  # the app's own check reports that
            for queue in sorted(self.queues - conf.config().routes.keys()):
                yield checks.Error(f"the task queue {queue!r} is no route", id="twopool.E002")


def routes(config: Config, taken: Collection[str]) -> set[str]:
    """A backend with no list of queues takes every route that has no handler."""
    backends = [each for each in task_backends.all() if isinstance(each, TaskBackend)]
    return {queue for each in backends for queue in each.queues or config.routes.keys() - taken}


def run_task(message: Message[TaskCall]) -> None:
    call = message.data
    backend = next((each for each in task_backends.all() if each.alias == call.backend), None)
    if not isinstance(backend, TaskBackend):
        raise Park(f"settings.TASKS has no twopool backend named {call.backend!r}")
    task = _find(call.task).using(
        backend=call.backend, queue_name=call.queue, run_after=call.run_after
    )
    now, worker = timezone.now(), f"{socket.gethostname()}:{os.getpid()}"
    result = replace(
        _result(
            task, message.message_id or "", call.backend, call.args, call.kwargs, call.enqueued_at
        ),
        status=TaskResultStatus.RUNNING,
        started_at=now,
        last_attempted_at=now,
        worker_ids=[worker] * message.attempt,  # their number is the context's `attempt`
    )
    signals.task_started.send(type(backend), task_result=result)
    context = [TaskContext(task_result=result)] if task.takes_context else []
    try:
        value = task.call(*context, *result.args, **result.kwargs)
        if isinstance(value, Generator | AsyncGenerator | Coroutine):
            raise TypeError(f"the task returned a {type(value).__name__}, which nothing runs")
    except BaseException as error:
        path = f"{type(error).__module__}.{type(error).__qualname__}"
        result.errors.append(TaskError(exception_class_path=path, traceback=traceback.format_exc()))
        _finish(backend, result, TaskResultStatus.FAILED, None)
        raise
    _finish(backend, result, TaskResultStatus.SUCCESSFUL, value)


def _result(
    task: Any, task_id: str, backend: str, args: Any, kwargs: Any, enqueued_at: datetime | None
) -> Any:
    return TaskResult(
        task=task,
        id=task_id,
        status=TaskResultStatus.READY,
        enqueued_at=enqueued_at,
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=args,
        kwargs=kwargs,
        backend=backend,
        errors=[],
        worker_ids=[],
    )


def _finish(backend: TaskBackend, result: Any, status: TaskResultStatus, value: object) -> None:
    changes = {"status": status, "finished_at": timezone.now(), "_return_value": value}
    for name, each in changes.items():
        object.__setattr__(result, name, each)  # as Django's own backends change a frozen result
    signals.task_finished.send_robust(type(backend), task_result=result)


def _find(path: str) -> Any:
    """A message may name anything, so only the project's own modules are imported for one."""
    module, _, name = path.rpartition(".")
    project = os.environ.get("DJANGO_SETTINGS_MODULE", "").partition(".")[0]
    own = [project, *(each.name for each in apps.get_app_configs())]
    if module.startswith(tuple(f"{package}." for package in own if package)) and "__" not in module:
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
    task = getattr(sys.modules.get(module), name, None)
    if not isinstance(task, Task):
        raise Park(f"there is no task {path!r}")
    return task
