"""Long work, told on standard error: a line for each step, and on a terminal a bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from twopool.cli.output import safe


class Steps:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )

    def step(self, text: str) -> None:
        self._console.print(safe(text), soft_wrap=True)

    @contextmanager
    def bar(self, text: str, total: int) -> Iterator[Callable[[int], None]]:
        """The value takes each further count. Several bars may be open at once."""
        task = self._bars.add_task(safe(text), total=total)
        self._bars.start()
        try:
            yield lambda count: self._bars.advance(task, count)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self._bars.stop()
