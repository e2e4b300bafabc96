"""The worker's log, as text or as JSON lines. Others' text can forge no line in either."""

import json
import logging
from datetime import datetime

from twopool.cli.output import safe
from twopool.log_limit import enable_loggers
from twopool.text import without_passwords

LONGEST_LINE = 4000
MOST_LINES = 200  # of a traceback

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_CONTEXT = ("route", "pool", "group", "attempt", "message_id")


def set_up(style: str | None, level: str | None) -> None:
    """Where the application has set up logging, only what the flags ask for changes."""
    enable_loggers()
    own = logging.getLogger("twopool")
    if style or not own.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(JsonFormatter() if style == "json" else TextFormatter())
        logging.basicConfig(handlers=[handler], level=(level or "info").upper(), force=True)
        logging.captureWarnings(True)
    elif level:
        own.setLevel(level.upper())


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        head = f"{self.formatTime(record)} {record.levelname} [{record.process}]"
        known = [(name, getattr(record, name, None)) for name in _CONTEXT]
        context = "".join(f" {name}={value!r}" for name, value in known if value is not None)
        lines = [f"{head} {_clean(record.getMessage())}{_clean(context)}"]
        lines += [f"  | {line}" for line in _traceback(self, record)]
        return "\n".join(map(safe, lines))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone()
        entry = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": _clean(record.getMessage()),
        }
        if lines := _traceback(self, record):
            entry["exception"] = "\n".join(lines)
        for name, value in vars(record).items():
            if name not in _STANDARD:
                entry.setdefault(name, value)
        return without_passwords(json.dumps(entry, default=str, skipkeys=True))


def _traceback(formatter: logging.Formatter, record: logging.LogRecord) -> list[str]:
    text = formatter.formatException(record.exc_info) if record.exc_info else record.stack_info
    lines = text.split("\n") if text else []
    if len(lines) > MOST_LINES:
        lines[MOST_LINES // 2 : -MOST_LINES // 2] = ["..."]
    return [_clean(line) for line in lines]


def _clean(text: str) -> str:
    text = without_passwords(text)
    return text if len(text) <= LONGEST_LINE else text[:LONGEST_LINE] + "..."
