"""The topology in forms that other tools read."""

from twopool.broker.port import Binding, Exchange, Queue
from twopool.config import Config, format_duration
from twopool.headers import QueueRole
from twopool.topology import plan
from twopool.topology.names import Names


def definitions(config: Config, vhost: str) -> dict[str, list[dict[str, object]]]:
    """For RabbitMQ's import. Exchanges that routes bind belong to others, and are left out."""
    result: dict[str, list[dict[str, object]]] = {"exchanges": [], "queues": [], "bindings": []}
    lasting = {"durable": True, "auto_delete": False}
    for item in plan.everything(config):
        common = {"vhost": vhost, "arguments": dict(item.arguments)}
        match item:
            case Exchange(name, kind):
                exchange = {"name": name, "type": kind, "internal": False}
                result["exchanges"].append({**exchange, **lasting, **common})
            case Queue(name):
                result["queues"].append({"name": name, **lasting, **common})
            case Binding(source, queue, key):
                ends = {"source": source, "destination": queue, "destination_type": "queue"}
                result["bindings"].append({**ends, "routing_key": key, **common})
    return result


def mermaid(config: Config) -> str:
    """A flowchart of how messages travel, with the ladder drawn as one box."""
    names = Names(config.namespace)
    lines = [
        f"exchange{{{{{_label(names.exchange)}}}}}",
        f"ladder[[{_label('delay ladder')}]] -- due --> dlx{{{{{_label(names.dlx)}}}}}",
        f'dlx -. "route is gone" .-> stray[({_label(names.stray)})]',
    ]
    bound = dict.fromkeys(bind.exchange for r in config.routes.values() for bind in r.bind)
    sources = {exchange: f"source{number}" for number, exchange in enumerate(bound)}
    lines += [f"{node}{{{{{_label(exchange)}}}}}" for exchange, node in sources.items()]
    for number, (name, route) in enumerate(config.routes.items()):
        node = {role: f"{role}{number}" for role in QueueRole}
        primary, secondary = node[QueueRole.PRIMARY], node[QueueRole.SECONDARY]
        lines.append(f"subgraph route{number}[{_label(name)}]")
        lines += [f"    {node[role]}[({_label(names.queue(name, role))})]" for role in QueueRole]
        if further := plan.further_queues(name, route):
            lines.append(f"    overflow{number}[({_label('overflow queues')})]")
        lines.append("end")
        edges = [
            ("exchange", name, primary),
            *((sources[bind.exchange], bind.key or "(no key)", primary) for bind in route.bind),
            (primary, "failed", "ladder"),
            ("dlx", name, secondary),
            (secondary, "failed again", "ladder"),
            (secondary, f"after {route.retry.attempts} attempts", node[QueueRole.PARKED]),
            (secondary, "workers died with it", node[QueueRole.SUSPECT]),
            (node[QueueRole.SUSPECT], "killed a worker", node[QueueRole.PARKED]),
        ]
        if further:
            edges.append((primary, "waits for its turn", f"overflow{number}"))
        if route.primary.demote_after:
            edges.append((primary, f"after {format_duration(route.primary.demote_after)}", "dlx"))
        lines += [f"{start} -- {_label(text)} --> {end}" for start, text, end in edges]
    return "\n    ".join(["flowchart LR", *lines])


def _label(text: str) -> str:
    """Quoted, and with Mermaid's entity codes for all that could be taken for markup."""
    shown = (char if char.isalnum() or char in " .-_()" else f"#{ord(char)};" for char in text)
    return f'"{"".join(shown)}"'
