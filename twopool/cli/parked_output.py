"""How `twopool parked` prints groups and messages."""

import json
from collections.abc import Iterator, Sequence

import click

from twopool.cli.output import print_json, safe
from twopool.cli.table import show, table
from twopool.clock import Clock
from twopool.config import format_duration
from twopool.operate.parked.message import ParkedMessage, moment, readable
from twopool.operate.parked.queue import Group

GROUPS_SHOWN = 25
ERROR_SHOWN = 200  # characters
TEXT_SHOWN = 16_384
BINARY_SHOWN = 512


def groups_as_json(route: str, groups: Sequence[Group]) -> dict[str, object]:
    listed = [
        {
            "reason": group.reason,
            "error": group.error,
            "count": group.count,
            "oldest": moment(group.oldest),
            "newest": moment(group.newest),
            "first_id": group.first_id,
        }
        for group in groups
    ]
    return {"route": route, "count": sum(g.count for g in groups), "groups": readable(listed)}


def show_groups(route: str, groups: Sequence[Group]) -> None:
    if groups:
        headings = ("Count", "Reason", "Oldest", "Newest", "Error")
        show(table(headings, map(_row, groups[:GROUPS_SHOWN]), left=(1, 4)))
    if rest := groups[GROUPS_SHOWN:]:
        count = sum(group.count for group in rest)
        click.echo(f"And {count:,} in {len(rest):,} smaller group(s), which --json lists.")
    click.echo(f"{sum(group.count for group in groups):,} parked message(s) in route {route}.")


def _row(group: Group) -> tuple[str, ...]:
    error = readable(group.error or "")
    error = error if len(error) <= ERROR_SHOWN else error[: ERROR_SHOWN - 3] + "..."
    return f"{group.count:,}", str(group.reason), _age(group.oldest), _age(group.newest), error


def _age(unix_ms: int | None) -> str:
    return "?" if unix_ms is None else format_duration((Clock().unix_ms() - unix_ms) // 1000)


def show_message_as_json(message: ParkedMessage) -> None:
    print_json(message.about() | message.body_as_json())


def show_message(message: ParkedMessage) -> None:
    about = message.about()
    size = about.pop("size")
    for name, value in about.items():
        if value not in (None, {}):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            click.echo(f"{name.replace('_', ' '):<14}{safe(text)}")
    click.echo(f"{'body':<14}{size:,} bytes")
    for line in _body_lines(message.envelope.body):
        click.echo(f"  {line}")  # indented, so that a body cannot pass for the facts above
    click.echo()


def _body_lines(body: bytes) -> Iterator[str]:
    try:
        text = body.decode()
    except UnicodeDecodeError:
        is_cut = len(body) > BINARY_SHOWN
        yield from (_hex(at, body[at : at + 16]) for at in range(0, len(body[:BINARY_SHOWN]), 16))
    else:
        is_cut = len(text) > TEXT_SHOWN
        yield from map(safe, text[:TEXT_SHOWN].split("\n"))
    if is_cut:
        yield "... cut here; --json has all of it"


def _hex(at: int, row: bytes) -> str:
    letters = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
    return f"{at:04x}  {row.hex(' '):<47}  {letters}"
