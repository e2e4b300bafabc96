"""The model of the typed scene."""

from pydantic import BaseModel


class Order(BaseModel):
    id: str
    sku: str
    sent: str
    do: str
    customer: int
    total: float
    express: bool
    tags: list[str]
    note: str
