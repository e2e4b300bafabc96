"""Who takes part: a contestant's module, and how it is set up."""

import ast
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Entrant:
    name: str
    module: str
    pace: int  # roughly how many it drains a second, which only decides how many it is given
    role: Literal["ours", "peer", "client", "limit"] = "peer"
    job: dict[str, Any] = field(default_factory=dict)
    pools: tuple[str, ...] = ("primary",)  # a worker process for each
    scraped: bool = False
    redis: bool = False
    is_released: bool = False  # twopool as it was released, and not as it is

    def plus(self, variant: str, **changes: Any) -> Self:
        return replace(self, name=f"{self.name}+{variant}", **changes)

    def is_among(self, names: list[str]) -> bool:
        """`twopool+` names all its variants."""
        return self.name in names or self.name.partition("+")[0] + "+" in names

    @property
    def settings(self) -> str:
        source = Path(__file__).with_name("contestants").joinpath(f"{self.module}.py").read_text()
        return " ".join((ast.get_docstring(ast.parse(source)) or "").split())


TWOPOOL = Entrant("twopool", "twopool", 90_000, "ours")
RELEASED = Entrant("released", "twopool", 90_000, "ours", is_released=True)
AIO_PIKA = Entrant("aio-pika", "aio_pika", 9000)
DRAMATIQ = Entrant("dramatiq", "dramatiq", 8000)
FASTSTREAM = Entrant("faststream", "faststream", 5000)
CELERY = Entrant("celery", "celery", 4000)
TASKIQ = Entrant("taskiq", "taskiq", 4000)
PIKA = Entrant("pika", "pika", 15_000, "client")
PIKA_BATCHED = PIKA.plus("batched", job={"ack_every": 200}, pace=40_000)
PY_AMQP = Entrant("py-amqp", "py_amqp", 15_000, "client")
BARE = Entrant("bare-socket", "bare_socket", 90_000, "limit")

AIO_PIKA_TWO = AIO_PIKA.plus("two-queues", job={"two_queues": True})
CELERY_TWO = CELERY.plus("two-queues", job={"two_queues": True}, pools=("primary", "secondary"))

FASTEST = (TWOPOOL, AIO_PIKA, DRAMATIQ)
SLOWER = (FASTSTREAM, CELERY, TASKIQ)
PEERS = (AIO_PIKA, DRAMATIQ, *SLOWER)
