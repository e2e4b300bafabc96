"""What the tests share. The fixtures are in conftest.py."""

from tests.support.client import Client, Raw, Refused
from tests.support.commands import Process
from tests.support.properties import encode, fields, header_entries, odd_properties
from tests.support.waiting import eventually, soon

__all__ = [
    "Client",
    "Process",
    "Raw",
    "Refused",
    "encode",
    "eventually",
    "fields",
    "header_entries",
    "odd_properties",
    "soon",
]
