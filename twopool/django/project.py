"""The project's one `App`, with the handlers of every installed app."""

from importlib import import_module
from types import ModuleType
from typing import Any

from django.apps import apps
from django.conf import settings
from django.utils.module_loading import import_string, module_has_submodule

from twopool.app import App, Router
from twopool.django import conf

TASK_BACKEND = "twopool.django.backend.TaskBackend"


class ProjectApp(App):
    """It finds its handlers only once a worker asks, so a web process never imports them."""

    def __init__(self) -> None:
        super().__init__(conf.config())
        self._has_discovered = False

    def discover(self) -> None:
        """Import each app's `handlers`, and take the routes of Django's tasks."""
        if self._has_discovered:
            return
        found = [value for module in app_modules("handlers") for value in vars(module).values()]
        # `isinstance` would evaluate Django's lazy objects.
        for router in dict.fromkeys(value for value in found if issubclass(type(value), Router)):
            if router is not self:
                self.include(router)
        if getattr(settings, "TASKS", None) and _uses_task_backend():
            from twopool.django import backend

            app_modules("tasks")
            taken = {route for route, _ in super()._all_handlers()}
            for route in backend.routes(self.config, taken):
                self.handler(route)(backend.run_task)
        lifespan = conf.written().get("lifespan")
        self._lifespan = import_string(lifespan) if isinstance(lifespan, str) else lifespan
        self._has_discovered = True

    def _all_handlers(self) -> list[tuple[str, Any]]:
        self.discover()
        return super()._all_handlers()


def app_modules(name: str) -> list[ModuleType]:
    return [
        import_module(f"{each.name}.{name}")
        for each in apps.get_app_configs()
        if not each.name.startswith("django.") and module_has_submodule(each.module, name)
    ]


def _uses_task_backend() -> bool:
    classes = (import_string(each["BACKEND"]) for each in settings.TASKS.values())
    bases = (base for each in classes for base in each.__mro__)
    return any(f"{base.__module__}.{base.__name__}" == TASK_BACKEND for base in bases)


app = ProjectApp()
