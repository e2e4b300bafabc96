"""The whole of `twopool.toml`: a namespace, its routes, and the rules that span them."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import to_jsonable_python

from twopool.config.periodic import Periodic
from twopool.config.route import Route, matching
from twopool.config.section import BadSetting, Section, suggest
from twopool.config.units import Duration, Rate
from twopool.errors import ConfigError

Name = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9_-]{0,59}",
        "a name is 1 to 60 letters, digits, - or _, and starts with a letter or digit",
    ),
]

_WAIT_BEFORE_A_LONG_RUN = 300.0


class Config(Section):
    """twopool's routes, and the namespace that their queues share."""

    namespace: Name
    """The exchange that producers publish to, and the start of every queue's name."""
    ack_timeout: Duration = 1800.0
    """The broker's consumer_timeout. From RabbitMQ 4.3, a worker asks for what it needs."""
    defaults: Route = Field(default=Route(), repr=False)
    """Settings for every route. A route's own keys win, key by key."""
    routes: dict[Name, Route]
    schedules: dict[Name, Periodic] = Field(default_factory=dict)
    """Messages that workers send at set times."""

    def __init__(self, /, **keys: Any) -> None:
        defaults, routes = _written(keys.pop("defaults", {})), keys.get("routes")
        if not isinstance(defaults, Mapping):
            raise BadSetting(["defaults"], ": should be a table")
        if isinstance(routes, Mapping):
            keys["routes"] = {name: merge(defaults, route) for name, route in routes.items()}
        try:
            super().__init__(**keys)
        except BadSetting as fault:
            raise _traced(fault, defaults, routes) from None

    @field_validator("namespace")
    @classmethod
    def _is_not_the_brokers(cls, namespace: str) -> str:
        if namespace == "amq":
            raise ValueError("RabbitMQ keeps that name for itself")
        return namespace

    @model_validator(mode="after")
    def _routes_fit(self) -> Self:
        if not self.routes:
            raise BadSetting(["routes"], ": add at least one, such as [routes.emails]")
        if "delay" in self.routes:
            raise BadSetting(["routes", "delay"], ": the delay ladder uses that name")
        for name, route in self.routes.items():
            self._check_binds(name, route)
        for name, schedule in self.schedules.items():
            if schedule.route not in self.routes:
                problem = f": no such route; {suggest(schedule.route, self.routes)}"
                raise BadSetting(["schedules", name, "route"], problem)
        return self

    def _check_binds(self, name: str, route: Route) -> None:
        for bind in route.bind:
            space, _, rest = bind.exchange.partition(".")
            if space == self.namespace and rest.partition(".")[0] in ("dlx", "stray", "delay"):
                problem = f": retries pass through {bind.exchange!r}, so it cannot be bound"
                raise BadSetting(["routes", name, "bind"], problem)

    def route(self, name: str) -> Route:
        if name not in self.routes:
            raise ConfigError(f"no route {name!r}; {suggest(name, self.routes)}")
        return self.routes[name]

    def hold_limit(self, route: Route) -> float:
        """The longest that a message may wait inside a worker before its run begins."""
        return (self.longest_hold(route) - route.timeout) / 2

    def longest_hold(self, route: Route) -> float:
        """The longest that a delivery may stay unacknowledged: `ack_timeout`, if the route fits."""
        buffered = route.buffer.max_wait if route.buffer else 0
        if route.timeout < self.ack_timeout and route.timeout + 2 * buffered <= self.ack_timeout:
            return self.ack_timeout
        return route.timeout + 2 * max(buffered, _WAIT_BEFORE_A_LONG_RUN)

    def written(self) -> dict[str, Any]:
        """As plain data, from which `Config` makes its like."""
        table: dict[str, Any] = _plain(self)
        return table

    def only(self, route_names: Iterable[str]) -> "Config":
        """With these routes alone, and their schedules."""
        routes = {name: self.route(name) for name in route_names}
        schedules = {name: each for name, each in self.schedules.items() if each.route in routes}
        return Config(**dict(self, routes=routes, schedules=schedules))

    def with_concurrency(self, primary: int | None, secondary: int | None) -> "Config":
        pools = {"primary": primary, "secondary": secondary}
        change = {pool: {"concurrency": n} for pool, n in pools.items() if n is not None}
        routes = {name: merge(route, change) for name, route in self.routes.items()}
        return Config(**dict(self, routes=routes))


def merge(base: Any, over: Any) -> Any:
    """Tables merge key by key; any other value replaces what was there."""
    base, over = _written(base), _written(over)
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    return {**base, **{key: merge(base.get(key), value) for key, value in over.items()}}


def _written(value: Any) -> Any:
    """A section as the table that it was made from."""
    if isinstance(value, Section):
        return {key: getattr(value, key) for key in value.model_fields_set}
    return value


def _plain(value: Any) -> Any:
    if isinstance(value := _written(value), Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Rate | StrEnum):
        return str(value)
    return to_jsonable_python(value)


def _traced(fault: BadSetting, defaults: Mapping[str, Any], routes: Any) -> BadSetting:
    """Point at `[defaults]` when that is where a route's bad key was written."""
    keys = fault.path[2:]
    if keys and _has(defaults, keys) and not _has(routes, fault.path[1:]):
        return BadSetting(("defaults", *keys), f"{fault.problem} (for route {fault.path[1]})")
    return fault


def _has(table: Any, path: tuple[str | int, ...]) -> bool:
    table = _written(table)
    if not path or not isinstance(table, Mapping):
        return True
    return path[0] in table and _has(table[path[0]], path[1:])
