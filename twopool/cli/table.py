"""Tables whose cells stay text."""

from collections.abc import Collection, Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from twopool.cli.output import safe

_PIPE_WIDTH = 2000  # so that no row is folded where grep would read it


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[int]) -> Table:
    """The columns numbered in `left` hold words, and may fold. The others hold figures."""
    made = Table(box=None, pad_edge=False, header_style="bold")
    for number, heading in enumerate(headings):
        if number in left:
            made.add_column(heading, overflow="fold")
        else:
            made.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        made.add_row(*(Text(safe(cell)) for cell in row))
    return made


def show(renderable: RenderableType) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(renderable)
