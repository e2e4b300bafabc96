"""One schedule's settings. The docstrings under the fields are the JSON Schema's descriptions."""

from datetime import UTC, datetime, tzinfo
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import Field, field_validator, model_validator

from twopool.bodies.encode import serialize
from twopool.config.section import BadSetting, Section, suggest
from twopool.config.units import OptionalDuration, format_duration
from twopool.errors import ConfigError

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIVE_FIELDS = "write minute, hour, day of month, month and day of week"


class Periodic(Section):
    """A message that workers send to a route's secondary pool at set times."""

    route: str
    """The route that runs it."""
    cron: Annotated[str, Field(max_length=1000)] | None = None
    """Minute, hour, day of month, month and day of week, such as "0 3 * * *"."""
    every: OptionalDuration = None
    """In place of cron: a fixed gap, counted from the start of 1970 in UTC."""
    timezone: str = "UTC"
    """The zone that cron is read in, such as "Europe/Berlin"."""
    body: Any = Field(default_factory=dict)
    """The message's data, sent as JSON."""
    missed: Literal["once", "skip"] = "once"
    """After downtime, run the last tick that was missed, or none."""

    @property
    def zone(self) -> tzinfo:
        return UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)

    @property
    def timing(self) -> str:
        return f"every {format_duration(self.every)}" if self.every else str(self.cron)

    @field_validator("cron")
    @classmethod
    def _has_times(cls, cron: str | None) -> str | None:
        if cron is None:
            return None
        fields = _NICKNAMES.get(cron.strip().lower(), cron).split()
        if len(fields) != 5:  # programs disagree on what a sixth means
            raise ValueError(f'{_FIVE_FIELDS}, as in "0 3 * * *"; for seconds, use every = "30s"')
        try:
            next(CronSim(cron := " ".join(fields), datetime.now(UTC)))
        except CronSimError as error:
            raise ValueError(f"{str(error).lower()}; {_FIVE_FIELDS}") from None
        except StopIteration:
            raise ValueError("no day matches it") from None
        return cron

    @field_validator("every")
    @classmethod
    def _is_not_too_often(cls, every: float | None) -> float | None:
        if every is not None and every < 1:
            raise ValueError("should be at least 1s")
        return every

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, name: str) -> str:
        try:
            if name != "localtime":  # workers on different machines would disagree
                return ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            pass
        zones = sorted(available_timezones() - {"localtime"})
        near = [zone for zone in zones if zone.lower().endswith(name.lower().replace(" ", "_"))]
        hint = suggest(near[0] if name and near else name, zones)
        hint = hint if hint.startswith("did") else 'write a name such as "Europe/Berlin"'
        raise ValueError(f"no such time zone; {hint}")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.cron is None and self.every is None:
            raise BadSetting(["cron"], ' is required, or else every = "30s"')
        if self.cron is not None and self.every is not None:
            raise BadSetting(["every"], ": give cron or every, not both")
        if self.every is not None and self.timezone != "UTC":
            raise BadSetting(["timezone"], ": it needs cron, since every is the same in all zones")
        try:
            serialize(self.body)
        except ConfigError as fault:
            raise BadSetting(["body"], f": {fault}") from None
        return self
