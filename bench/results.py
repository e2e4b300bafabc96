"""The results file: every round's figures, by broker version, scene and contestant."""

import json
import statistics
from pathlib import Path
from typing import TypedDict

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


def load(path: Path) -> Results:
    if not path.exists():
        return Results(machine="", packages={}, settings={}, brokers={})
    results: Results = json.loads(path.read_text())
    return results


def save(path: Path, results: Results) -> None:
    path.write_text(json.dumps(results, indent=1) + "\n")


def values(entry: Entry, metric: str) -> list[float]:
    return [figures[metric] for figures in entry["rounds"]]


def median(entry: Entry, metric: str) -> float:
    return statistics.median(values(entry, metric))


def was_cut_off(entry: Entry) -> bool:
    return any(figures.get("cut_off") for figures in entry["rounds"])
