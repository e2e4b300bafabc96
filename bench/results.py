"""The results file: every round's figures, by broker version, scene and contestant."""

import json
import statistics
from pathlib import Path
from typing import TypedDict

FILE = Path(__file__).with_name("results.json")

Figures = dict[str, float]


class Entry(TypedDict):
    role: str
    rounds: list[Figures]


Standings = dict[str, Entry]


class Results(TypedDict):
    machine: str
    packages: dict[str, str]
    settings: dict[str, str]
    brokers: dict[str, dict[str, Standings]]


def load() -> Results:
    if not FILE.exists():
        return Results(machine="", packages={}, settings={}, brokers={})
    results: Results = json.loads(FILE.read_text())
    return results


def save(results: Results) -> None:
    FILE.write_text(json.dumps(results, indent=1) + "\n")


def values(entry: Entry, metric: str) -> list[float]:
    return [figures[metric] for figures in entry["rounds"]]


def median(entry: Entry, metric: str) -> float:
    return statistics.median(values(entry, metric))


def best(standings: Standings, role: str, metric: str) -> str:
    """The name of the best contestant in this role, or an empty one."""
    names = [name for name, entry in standings.items() if entry["role"] == role]
    choose = max if metric == "rate" else min
    return choose(names, key=lambda name: median(standings[name], metric), default="")


def was_cut_off(entry: Entry) -> bool:
    return any(figures.get("cut_off") for figures in entry["rounds"])
