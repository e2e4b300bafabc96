"""How `twopool parked` and `twopool waiting` print counts and messages."""

import json
from collections.abc import Iterator

import click

from twopool.cli.output import print_json, safe
from twopool.cli.table import show, table
from twopool.clock import Clock
from twopool.config import format_duration
from twopool.operate.messages.message import StoredMessage, moment, readable
from twopool.operate.messages.selection import FACTS
from twopool.operate.messages.summary import Row, Summary

ROWS_SHOWN = 25
VALUE_SHOWN = 200  # characters
TEXT_SHOWN = 16_384
BINARY_SHOWN = 512


def place(route: str | None) -> str:
    return "all routes" if route is None else f"route {route}"


def summary_as_json(summary: Summary, kind: str) -> dict[str, object]:
    times = ("oldest", "newest", *(("next_due", "last_due") if kind == "waiting" else ()))
    listed = [
        {
            **row.values,
            "count": row.count,
            **{name: moment(getattr(row, name)) for name in times},
            "first_id": row.first_id,
        }
        for row in summary.rows
    ]
    total, route = summary.total, summary.selection.route
    return {"route": route, "total": total, "count": total, "groups": readable(listed)}


def show_summary(summary: Summary, kind: str) -> None:
    if rows := summary.rows[:ROWS_SHOWN]:
        # The long column goes last, and one that says nothing is left out.
        fields = [field for field in summary.by if field != "error" and _tells(summary, field)]
        last = ["error"] if "error" in summary.by else []
        times = ("Next", "Last") if kind == "waiting" else ("Oldest", "Newest")
        headings = ["Count", *map(_heading, fields), *times, *map(_heading, last)]
        cells = (
            (f"{row.count:,}", *_texts(row, fields), *_times(row, kind), *_texts(row, last))
            for row in rows
        )
        show(table(headings, cells, left=(*range(1, len(fields) + 1), len(fields) + 3)))
    if rest := summary.rows[ROWS_SHOWN:]:
        count = sum(row.count for row in rest)
        click.echo(f"And {count:,} in {len(rest):,} smaller group(s), which --json lists.")
    click.echo(f"{summary.total:,} {kind} message(s) in {place(summary.selection.route)}.")


def _tells(summary: Summary, field: str) -> bool:
    if len(summary.by) == 1:
        return True
    if field == "route":
        return summary.selection.route is None
    return field != "group" or any(row.values[field] is not None for row in summary.rows)


def _heading(field: str) -> str:
    return field.capitalize() if field in FACTS else safe(field)


def _texts(row: Row, fields: list[str]) -> Iterator[str]:
    for field in fields:
        text = readable(row.values[field] or "-")
        yield text if len(text) <= VALUE_SHOWN else text[: VALUE_SHOWN - 3] + "..."


def _times(row: Row, kind: str) -> Iterator[str]:
    now = Clock().unix_ms()
    for at in (row.next_due, row.last_due) if kind == "waiting" else (row.oldest, row.newest):
        if at is None:
            yield "-" if kind == "waiting" else "?"
        elif kind == "waiting":
            yield f"in {format_duration(-((now - at) // 1000))}" if at > now else "now"
        else:
            yield format_duration((now - at) // 1000)


def show_message_as_json(message: StoredMessage) -> None:
    print_json(message.about() | message.body_as_json())


def show_message(message: StoredMessage) -> None:
    about = message.about()
    size = about.pop("size")
    del about["ref"]
    for name, value in about.items():
        if value not in (None, {}):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            click.echo(f"{name.replace('_', ' '):<14}{safe(text)}")
    click.echo(f"{'body':<14}{size:,} bytes")
    for line in _body_lines(message.body):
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
