"""Keeps a menu cached, and records page views."""

import json
import os
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from tempfile import NamedTemporaryFile

from pydantic import BaseModel

from twopool import App, Message

DATA = Path(os.environ.get("DATA", "."))

app = App(Path(__file__).with_name("twopool.toml"))


class View(BaseModel):
    id: str
    page: str


@app.handler("refresh")
def refresh(_: Message[bytes]) -> None:
    """The signal's body means nothing: the catalog is read as it is now."""
    menu = defaultdict(list)
    for product in json.loads((DATA / "catalog.json").read_bytes()):
        menu[product["category"]].append(product["name"])
    with NamedTemporaryFile("w", dir=DATA, delete=False) as draft:
        json.dump(menu, draft)
    os.replace(draft.name, DATA / "menu.json")


@app.batch("views")
def count(batch: list[Message[View]]) -> None:
    """Delivery is at least once. With a row for each id, a redelivery does not count twice."""
    with closing(sqlite3.connect(DATA / "views.db")) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS views (id TEXT PRIMARY KEY, page TEXT)")
        rows = [(message.data.id, message.data.page) for message in batch]
        database.executemany("INSERT OR IGNORE INTO views VALUES (?, ?)", rows)
