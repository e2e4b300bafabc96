"""Exchanges and bindings: which queues a message reaches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from twopool.broker.port import Binding, Exchange


class Routing:
    def __init__(self) -> None:
        self.exchanges: dict[str, Exchange] = {}
        self._bindings: dict[str, list[Binding]] = defaultdict(list)

    def bind(self, binding: Binding) -> None:
        if binding not in self._bindings[binding.exchange]:
            self._bindings[binding.exchange].append(binding)

    def queues(self, name: str, key: str, headers: Mapping[str, Any]) -> list[str]:
        if (exchange := self.exchanges.get(name)) is None:
            return []
        found = [b.queue for b in self._bindings[name] if _matches(exchange, b, key, headers)]
        if not found and (alternate := exchange.arguments.get("alternate-exchange")):
            return self.queues(str(alternate), key, headers)
        return list(dict.fromkeys(found))


def _matches(exchange: Exchange, binding: Binding, key: str, headers: Mapping[str, Any]) -> bool:
    match exchange.type:
        case "direct":
            return binding.key == key
        case "topic":
            return _fits(_words(binding.key), _words(key))
        case "headers":
            wanted = binding.arguments.items()
            return all(headers.get(name) == value for name, value in wanted if name != "x-match")
    return True


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


def _fits(pattern: Sequence[str], words: Sequence[str]) -> bool:
    match pattern:
        case ["#", *rest]:
            return any(_fits(rest, words[skipped:]) for skipped in range(len(words) + 1))
        case [first, *rest]:
            return bool(words) and first in ("*", words[0]) and _fits(rest, words[1:])
    return not words
