"""Printing. Bodies, errors and names on the broker come from others, and must stay text."""

import json

import click


def safe(text: str) -> str:
    """One line that a terminal shows and does not obey: control characters become escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
