"""twopool's own headers: what it notes on a message as it travels. They are a stored format."""

from enum import StrEnum


class Place(StrEnum):
    """A route's queues. The first two also name its pools."""

    PRIMARY = "primary"
    SECONDARY = "secondary"
    SUSPECT = "suspect"
    PARKED = "parked"


def level_header(level: int) -> str:
    """Set to 1 on a message that must wait in this level of the ladder."""
    return f"twopool-wait-{level:02}"
