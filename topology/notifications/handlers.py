"""Hands each notification to a provider's HTTP API, and sorts its answers into outcomes."""

import json
import os
import time
from http import HTTPStatus
from pathlib import Path
from typing import Literal
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from pydantic import BaseModel

from twopool import App, Message, Park, Retry

PROVIDER_URL = os.environ.get("PROVIDER_URL", "http://127.0.0.1:8025/send")

app = App(Path(__file__).with_name("twopool.toml"))


class Notification(BaseModel):
    channel: Literal["sms", "email"]
    to: str
    text: str


@app.handler("send")
def send(message: Message[Notification]) -> None:
    """A plain `def` may block: it runs in its pool's own threads."""
    tags = {"pool": message.pool, "attempt": message.attempt, "started": time.time()}
    headers = {"Content-Type": "application/json"}
    if message.message_id:
        # Delivery is at least once. The id is the same on every run, so the provider can tell.
        headers["Idempotency-Key"] = message.message_id
    body = json.dumps({**message.data.model_dump(), "tags": tags}).encode()
    try:
        urlopen(Request(PROVIDER_URL, body, headers), timeout=5).close()
    except HTTPError as error:
        if error.code == HTTPStatus.TOO_MANY_REQUESTS:
            raise Retry(after=1, count=False) from error  # not this message's fault
        if error.code == HTTPStatus.UNPROCESSABLE_ENTITY:
            raise Park("the provider refuses this recipient") from error  # no retry would help
        raise  # tried again on the route's schedule
