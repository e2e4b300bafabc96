"""A scene's standings as a Markdown table, for the terminal and the docs alike."""

from bench.results import Entry, Standings, best, median, values, was_cut_off

TIE_MS = 5
NEAR_IDLE_MS = 100
LABELS = {  # the first that a scene has is its main figure
    "rate": "messages/s",
    "cpu": "CPU µs each",
    "broker_cpu": "broker CPU µs each",
    "messages": "messages",
    "p99": "p99 wait, ms",
    "p50": "median wait, ms",
    "others": "other runs/s",
    "at_once": "most at once",
    "group_at_once": "of one group",
    "a_second": "most starts in a second",
    "group_a_second": "in one group",
    "publishes": "publishes each",
    "parked": "parked",
    "circling": "copies/s afterwards",
    "memory": "memory, MB",
    "early_memory": "after a tenth, MB",
    "halfway_memory": "after half, MB",
    "idle_cpu": "CPU, %",
    "ready": "ms to its first run",
    "seconds": "seconds",
    "cpu_seconds": "CPU seconds",
    "answer": "ms",
}


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.1f}"


def metrics_of(standings: Standings) -> list[str]:
    first_rounds = [entry["rounds"][0] for entry in standings.values()]
    return [metric for metric in LABELS if all(metric in figures for figures in first_rounds)]


def figure(entry: Entry, metric: str) -> str:
    is_lower_bound = metric == "p99" and was_cut_off(entry)
    return "over " * is_lower_bound + number(median(entry, metric))


def _ratios(entry: Entry, standings: Standings) -> dict[str, str]:
    """Against the best of each kind of rival, and against the first row if it has variants."""
    rivals = [best(standings, role, "rate") for role in ("peer", "client", "limit")]
    names = [name for name in (*rivals, "released") if name in standings]
    first, *others = standings
    if not names or any(name.startswith(f"{first}+") for name in others):
        names = list(dict.fromkeys([first, *names]))
    rate = median(entry, "rate")
    return {f"/ {name}": f"{rate / max(median(standings[name], 'rate'), 1):.2f}" for name in names}


def _gaps(name: str, standings: Standings, idle: Standings) -> dict[str, str]:
    wait = median(standings[name], "p99")
    calm = idle.get(name.partition("+")[0]) if wait < NEAR_IDLE_MS else None
    gaps = {"p99 over idle, ms": f"{wait - median(calm, 'p99'):+,.1f}" if calm else ""}
    first = next(iter(standings.values()))
    if first["role"] == "ours" and standings[name]["role"] == "peer":
        gap = wait - median(first, "p99")
        gaps["beside twopool"] = "tie" if abs(gap) <= TIE_MS else "behind" if gap > 0 else "ahead"
    return gaps


def _row(name: str, standings: Standings, idle: Standings) -> dict[str, str]:
    entry = standings[name]
    main, *others = metrics_of(standings)
    rounds = values(entry, main)
    row = {
        "": name + (" (cut off)" if was_cut_off(entry) else ""),
        LABELS[main]: number(median(entry, main)),
        "range": f"{number(min(rounds))} to {number(max(rounds))}" if len(rounds) > 1 else "",
    }
    row |= {LABELS[metric]: number(median(entry, metric)) for metric in others}
    if main == "rate" and len(standings) > 1:
        row |= _ratios(entry, standings)
    if main == "p99" and standings is not idle:
        row |= _gaps(name, standings, idle)
    return row


def table(standings: Standings, idle: Standings) -> str:
    rows = [_row(name, standings, idle) for name in standings]
    named = dict.fromkeys(column for row in rows for column in row)
    columns = [column for column in named if any(row.get(column) for row in rows)]
    widths = [max(len(column), *(len(row.get(column, "")) for row in rows)) for column in columns]

    def line(cells: list[str]) -> str:
        figures = map(str.rjust, cells[1:], widths[1:])
        return f"| {' | '.join([cells[0].ljust(widths[0]), *figures])} |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    body = ([row.get(column, "") for column in columns] for row in rows)
    return "\n".join(map(line, [columns, rule, *body]))
