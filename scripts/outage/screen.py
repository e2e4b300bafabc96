"""What the demo shows: a live panel on a terminal, a line a second in a pipe, and the summary."""

from collections import deque

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from scripts.outage.ledger import KINDS, Ledger
from scripts.outage.story import CODES_PER_SECOND, Story

WIDTH = 80
HISTORY = 47
SAMPLE_SECONDS = 0.7
BLOCKS = "▁▂▃▄▅▆▇█"


def _sparkline(history: deque[float], least_top: float, style: str) -> Text:
    top = max([least_top, *history])
    return Text("".join(BLOCKS[round(7 * value / top)] for value in history), style)


def _table(first: str, *figures: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _counts(*counts: int) -> list[str]:
    return [f"{count:,}" for count in counts]


def _recent_wait(ledger: Ledger) -> float:
    return ledger.urgent_wait(0.5, last=CODES_PER_SECOND)


class Dashboard:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._backlogs: deque[float] = deque(maxlen=HISTORY)
        self._waits: deque[float] = deque(maxlen=HISTORY)
        self._samples = 0

    def show(self, seconds: float, story: Story, ledger: Ledger) -> None:
        if seconds >= self._samples * SAMPLE_SECONDS:
            self._samples += 1
            self._backlogs.append(ledger.backlog)
            self._waits.append(_recent_wait(ledger))
        chapter = Text(story.chapter, "bold red" if story.in_outage else "bold green")
        parts = Group(chapter, "", self._pools(ledger), "", self._trends(ledger))
        panel = Panel(parts, title=f"twopool · {seconds:.0f} s", width=WIDTH, padding=(1, 2))
        self._live.update(panel, refresh=True)

    def _pools(self, ledger: Ledger) -> Table:
        table = _table("", "waiting", "runs/s", "succeeded", "failed")
        for pool, style in ("primary", "cyan"), ("secondary", "yellow"):
            runs, failed = ledger.runs[pool], ledger.failures[pool]
            figures = _counts(ledger.depths[pool], ledger.rate(pool), runs - failed, failed)
            table.add_row(f"{pool} pool", *figures, style=style)
        table.add_row("not yet due", *_counts(ledger.depths["ladder"]))
        table.add_row("noisy customers", *_counts(ledger.depths["overflow"]))
        table.add_row("parked", *_counts(ledger.depths["parked"]))
        return table

    def _trends(self, ledger: Ledger) -> Table:
        grid = Table.grid(padding=(0, 1))
        grid.add_column()
        grid.add_column(justify="right", width=9)
        grid.add_row("backlog", f"{ledger.backlog:,}", _sparkline(self._backlogs, 4000, "yellow"))
        wait = f"{_recent_wait(ledger):.1f} ms"
        grid.add_row("login code wait", wait, _sparkline(self._waits, 100, "cyan"))
        return grid


class Transcript:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._chapter = ""
        self._next_line = 1

    def show(self, seconds: float, story: Story, ledger: Ledger) -> None:
        if story.chapter != self._chapter:
            self._chapter = story.chapter
            self._console.out(f"\n{story.chapter}")
        if seconds >= self._next_line:
            self._next_line = int(seconds) + 1
            pools = " | ".join(
                f"{pool} {ledger.depths[pool]:5,} waiting {ledger.rate(pool):4}/s"
                for pool in ("primary", "secondary")
            )
            pools += f" | noisy {ledger.depths['overflow']:5,}"
            wait = f"login code wait {_recent_wait(ledger):.1f} ms"
            self._console.out(f"{seconds:4.0f} s  {pools} | {wait}")


def summary(ledger: Ledger) -> RenderableType:
    table = _table("", "sent", "delivered", "parked", "missing")
    tallies = ledger.sent, ledger.delivered, ledger.refused
    rows = {kind: [tally[kind] for tally in tallies] for kind in KINDS}
    rows["all"] = [ledger.sent.total(), ledger.delivered.total(), ledger.depths["parked"]]
    for name, (sent, delivered, parked) in rows.items():
        figures = _counts(sent, delivered, parked, sent - delivered - parked)
        table.add_row(name, *figures, style="bold" if name == "all" else "")
    median, p99, worst = (f"{ledger.urgent_wait(share):.1f} ms" for share in (0.5, 0.99, 1))
    waits = f"Login codes waited {median} (median), {p99} (p99) and {worst} (worst),"
    beside = (
        f"beside a backlog of up to {ledger.deepest:,} and {ledger.failures.total():,} failed runs."
    )
    verdict = (
        Text("Every message is accounted for.", "bold green")
        if ledger.balanced
        else Text(f"The counts do not agree. The broker holds {dict(+ledger.depths)}.", "bold red")
    )
    repeats = f"Delivered twice: {ledger.repeats}. Run before its time: {ledger.early}."
    refused = "One receipt had an address that the provider refuses, so it is parked."
    return Group("", Text(waits, "bold"), beside, "", table, "", refused, repeats, verdict)
