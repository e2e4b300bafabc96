"""Printing. Bodies, errors and names on the broker come from others, and must stay text."""

import json

import click

from twopool.text import safe

__all__ = ["print_json", "safe"]


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
