"""`App` and `Router`: a configuration, the handlers for its routes, and ways to run them."""

import asyncio
import inspect
import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, Never, TypedDict, TypeVar, Unpack

from twopool.celery_format import dispatch
from twopool.celery_format.task import Task, refuse_options
from twopool.config import Config, load_config
from twopool.config.section import suggest
from twopool.errors import ConfigError, seconds
from twopool.executors.application import Application
from twopool.executors.hooks import ParkHook
from twopool.executors.local import LocalExecutors
from twopool.handler import Handler, check_hook
from twopool.headers import POOLS, QueueRole
from twopool.observe.address import Address
from twopool.policy import dedup
from twopool.policy.keys import KeyFunction
from twopool.publisher import Publisher
from twopool.worker import health
from twopool.worker.worker import Options, Worker

F = TypeVar("F", bound=Callable[..., object])
H = TypeVar("H", bound=ParkHook)

Resources = AbstractAsyncContextManager[Any]
Lifespan = Resources | Callable[[], Resources] | Callable[["App"], Resources]


class RunOptions(TypedDict, total=False):
    """As the flags of `twopool run`."""

    routes: Iterable[str]
    pool: Literal["primary", "secondary"] | None
    grace: float
    declare: bool
    http: str | int | None


class Router:
    """Handlers that live in another module than the app."""

    def __init__(self) -> None:
        self._handlers: list[tuple[str, Handler | Task]] = []
        self._routers: list[Router] = []

    def handler(self, route: str, *, key: KeyFunction | None = None) -> Callable[[F], F]:
        """Run a function on each message. `key` says which messages are copies of each other."""
        return self._register(route, partial(Handler, key=key))

    def batch(self, route: str, *, key: KeyFunction | None = None) -> Callable[[F], F]:
        """Run a function on each list of messages that the route's buffer gathers."""
        return self._register(route, partial(Handler, batch=True, key=key))

    def task(self, route: str, *, name: str | None = None, **options: Never) -> Callable[[F], F]:
        """Run Celery's calls of `name` as `function(*args, **kwargs)`. A route may have many."""
        refuse_options(options)
        return self._register(route, partial(Task, given_name=name))

    def include(self, router: "Router") -> None:
        self._routers.append(router)

    def _register(self, route: str, make: Callable[[F], Handler | Task]) -> Callable[[F], F]:
        if not isinstance(route, str):
            raise ConfigError('the decorator needs a route\'s name, as in @app.handler("emails")')

        def register(function: F) -> F:
            self._handlers.append((route, make(function)))
            return function

        return register

    def _all_handlers(self) -> list[tuple[str, Handler | Task]]:
        return self._handlers + [each for r in self._routers for each in r._all_handlers()]


class App(Router, Publisher):
    """It reads its configuration now, and touches the broker only to publish or to run."""

    def __init__(
        self,
        config: Config | str | os.PathLike[str] | None = None,
        *,
        url: str | None = None,
        lifespan: Lifespan | None = None,
        timeout: float = 5,
    ) -> None:
        if not isinstance(config, Config):
            config = load_config(None if config is None else Path(config))
        Router.__init__(self)
        Publisher.__init__(self, config.namespace, url, timeout=timeout)
        self.config = config
        self._lifespan = lifespan
        self._park_hooks: list[ParkHook] = []

    def on_park(self, hook: H) -> H:
        """Call this with a `Parked` once a message is parked. Its failure changes no outcome."""
        self._park_hooks.append(hook)
        return hook

    def configure(self, config: Config, url: str | None = None) -> None:
        """Replace what it was made with, before it publishes or runs."""
        self.config = config
        self._aim(config.namespace, url or self.settings.url.get_secret_value())

    async def run(self, **options: Unpack[RunOptions]) -> None:
        """The worker, in the caller's event loop. Cancel it for a graceful stop."""
        await _serve(*self._embedded_worker(**options))

    @asynccontextmanager
    async def running(self, **options: Unpack[RunOptions]) -> AsyncIterator[Worker]:
        """The worker, beside the caller's own code: it starts on entry, and stops at the end."""
        worker, address = self._embedded_worker(**options)
        async with self:
            serving = asyncio.create_task(_serve(worker, address))
            try:
                await asyncio.wait([serving, worker.started], return_when=asyncio.FIRST_COMPLETED)
                if serving.done():
                    serving.result()
                yield worker
            finally:
                serving.cancel()
                await asyncio.wait([serving])
            if not serving.cancelled():
                serving.result()

    def _embedded_worker(
        self,
        routes: Iterable[str] = (),
        pool: str | None = None,
        grace: float = Options.grace,
        declare: bool = True,
        http: str | int | None = None,
    ) -> tuple[Worker, Address | None]:
        if pool not in (None, *POOLS):
            raise ConfigError(f"pool={pool!r}: choose 'primary' or 'secondary'")
        options = Options((QueueRole(pool),) if pool else POOLS, seconds("grace", grace), declare)
        address = None if http is None else Address.parse(http)
        application = self.application(routes)
        executors = LocalExecutors(application, self.clock)
        outside = (self.settings, self.broker, self.clock, executors)
        return Worker(application.config, *outside, options), address

    def application(self, routes: Iterable[str] = ()) -> Application:
        """What a worker runs, for these routes or for all. Raises `ConfigError` if it cannot."""
        chosen = [routes] if isinstance(routes, str) else list(routes)
        config = self.config.only(chosen) if chosen else self.config
        handlers = self._handlers_for(config)
        decoders = {name: handler.decoder() for name, handler in handlers.items()}
        hooks = self._park_hooks
        return Application(config, self.settings, handlers, decoders, hooks, self._resources)

    def _resources(self) -> Resources:
        lifespan: Any = self._lifespan or nullcontext()
        if not isinstance(lifespan, AbstractAsyncContextManager) and callable(lifespan):
            parameters = inspect.signature(lifespan).parameters.values()
            takes_app = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
            lifespan = lifespan(self) if takes_app else lifespan()
        if not isinstance(lifespan, AbstractAsyncContextManager):
            raise ConfigError("lifespan= needs an async context manager: use @asynccontextmanager")
        return lifespan

    def _handlers_for(self, config: Config) -> dict[str, Handler]:
        for hook in self._park_hooks:
            check_hook(hook)
        handlers: dict[str, Handler] = {}
        tasks: dict[str, list[Task]] = {}
        for name, handler in self._all_handlers():
            self._check_route(name, handler)
            if isinstance(handler, Task):
                tasks.setdefault(name, []).append(handler)
                continue
            if handlers.setdefault(name, handler) != handler:
                both = f"{handlers[name].name} and {handler.name}"
                raise ConfigError(f"route {name} has two handlers: {both}")
            if handler.key and not dedup.folds(self.config.routes[name]):
                raise ConfigError(f"{handler.name} has a key, but route {name} has no `dedup`")
        for name, of_route in tasks.items():
            handlers[name] = dispatch.handler_of(of_route, self.config, name)
        for name in config.routes.keys() - handlers.keys():
            raise ConfigError(f"route {name} has no handler: add one, or leave it out with --route")
        return handlers

    def _check_route(self, name: str, handler: Handler | Task) -> None:
        if name not in self.config.routes:
            known = suggest(name, self.config.routes)
            raise ConfigError(f"{handler.name} handles {name!r}, which is no route; {known}")
        takes_tasks, setting = self.config.routes[name].format == "celery", 'format = "celery"'
        if isinstance(handler, Task) and not takes_tasks:
            raise ConfigError(f"{handler.name} is a task, so route {name} needs {setting}")
        if isinstance(handler, Handler) and takes_tasks:
            advice = "which runs one call at a time: register it with @app.task"
            raise ConfigError(f"{handler.name} handles route {name}, of {setting}, {advice}")


async def _serve(worker: Worker, address: Address | None) -> None:
    worker.control.reporting.read_series = lambda: health.read(worker).series
    with health.served(address, partial(health.read, worker)):
        await worker.run()
