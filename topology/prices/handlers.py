"""Works out the prices of all products in a batch, from their costs as they are now."""

import json
from pathlib import Path

from database import transaction
from pydantic import BaseModel

from twopool import App, Message

app = App(Path(__file__).with_name("twopool.toml"))

REPRICE = """
REPLACE INTO prices
SELECT sku, cents * 130 / 100 FROM costs WHERE sku IN (SELECT value FROM json_each(?))
"""


class Changed(BaseModel):
    sku: str


@app.batch("reprice")
def reprice(batch: list[Message[Changed]]) -> None:
    with transaction() as database:
        database.execute(REPRICE, [json.dumps([message.data.sku for message in batch])])
