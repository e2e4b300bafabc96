"""Message properties as bytes, read and written without twopool's own code."""

import json
from pathlib import Path

from pamqp.commands import Basic

FIXED_WIDTH = {"delivery_mode": 1, "priority": 1, "timestamp": 8}
VALUE_WIDTH = {
    tag: width
    for tags, width in {b"V": 0, b"tbB": 1, b"su": 2, b"Iif": 4, b"D": 5, b"lLdT": 8}.items()
    for tag in tags
}


def odd_properties():
    """Name to bytes: properties that the broker accepts and ordinary clients trip over."""
    cases = json.loads(Path(__file__).with_name("odd-properties.json").read_text())["cases"]
    return {name: bytes.fromhex(text) for name, text in cases.items()}


def encode(**properties):
    return Basic.Properties(**properties).marshal()


def fields(raw):
    """Property name to its encoded bytes, for those that are present."""
    flags, at, found = int.from_bytes(raw[:2]), 2, {}
    for name, flag in Basic.Properties.flags.items():
        if flags & flag:
            prefix = 4 if name == "headers" else 1
            width = FIXED_WIDTH.get(name) or prefix + int.from_bytes(raw[at : at + prefix])
            found[name] = raw[at : at + width]
            at += width
    return found


def header_entries(raw):
    """Header name to its type tag and encoded value, all as bytes."""
    table, at, found = fields(raw).get("headers", b""), 4, {}
    while at < len(table):
        tag = at + 1 + table[at]
        width = VALUE_WIDTH.get(table[tag], 4 + int.from_bytes(table[tag + 1 : tag + 5]))
        found[table[at + 1 : tag]] = table[tag : tag + 1 + width]
        at = tag + 1 + width
    return found
