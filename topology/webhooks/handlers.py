"""Posts each event to its customer's endpoint. Fairness and order are in twopool.toml alone."""

import os
from http import HTTPStatus
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from pydantic import BaseModel, Field

from twopool import App, Message, Park

# A real service looks up each customer's address in its database.
ENDPOINT = os.environ.get("ENDPOINT", "http://127.0.0.1:8026/{customer}")

app = App(Path(__file__).with_name("twopool.toml"))


class Event(BaseModel):
    customer: str = Field(pattern=r"^[a-z0-9-]+$")
    order: int
    event: str


@app.handler("deliver")
def deliver(message: Message[Event]) -> None:
    headers = {"Content-Type": "application/json"}
    if message.message_id:
        headers["Webhook-Id"] = message.message_id  # the same on a repeat
    request = Request(ENDPOINT.format(customer=message.data.customer), message.body, headers)
    try:
        urlopen(request, timeout=5).close()
    except HTTPError as error:
        if error.code == HTTPStatus.GONE:
            raise Park("the customer has removed this endpoint") from error  # the order goes on
        raise  # the order's later events wait for this one
