"""A FastAPI service that publishes, with the worker in its own event loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from database import transaction
from fastapi import FastAPI, HTTPException
from handlers import Changed, app
from pydantic import BaseModel, Field


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with app.running():
        yield


api = FastAPI(lifespan=lifespan)


class Amount(BaseModel):
    cents: int = Field(ge=0, le=10**12)


@api.put("/costs/{sku}", status_code=202)
def set_cost(sku: str, cost: Amount) -> None:
    with transaction() as database:
        database.execute("REPLACE INTO costs VALUES (?, ?)", [sku, cost.cents])
    # After the commit, or the handler might read the old cost. An async view awaits `app.publish`.
    app.publish_sync("reprice", Changed(sku=sku))


@api.get("/prices/{sku}")
def get_price(sku: str) -> dict[str, int]:
    with transaction() as database:
        row = database.execute("SELECT cents FROM prices WHERE sku = ?", [sku]).fetchone()
    if row is None:
        raise HTTPException(404)
    return {"cents": row[0]}
