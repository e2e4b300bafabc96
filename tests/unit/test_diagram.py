from tests.support.commands import ROOT
from twopool import Config
from twopool.topology.export import mermaid


def test_the_manual_shows_the_diagram_that_export_draws():
    drawn = mermaid(Config(namespace="shop", routes={"emails": {}}))
    assert f"```mermaid\n{drawn}\n```" in (ROOT / "docs/guides/how-it-works.md").read_text()
