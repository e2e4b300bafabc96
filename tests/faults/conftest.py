from contextlib import closing

import pytest

from tests.faults.ledger import Ledger
from tests.faults.rig import Rig
from tests.support.proxy import Proxy


@pytest.fixture
def rig(url, spawn, tmp_path):
    (tmp_path / "journal").touch()
    with (
        (tmp_path / "journal").open("rb") as journal,
        closing(Rig(url, spawn, Ledger(journal))) as rig,
    ):
        yield rig


@pytest.fixture
def ledger(rig):
    return rig.ledger


@pytest.fixture
def proxy(url):
    with Proxy(url) as started:
        yield started
