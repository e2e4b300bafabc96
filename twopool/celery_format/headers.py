"""What a task's headers say: its id and its times. Reading them needs none of the user's code."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from twopool.envelope import Envelope
from twopool.errors import InvalidBody
from twopool.headers import LARGEST_NUMBER
from twopool.wire import tables

RawHeaders = dict[bytes, bytes]

_VOID = b"V"
_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)


def note_task(envelope: Envelope) -> None:
    """Give a task's id, `eta` and `expires` their twopool forms, which its copies then carry."""
    sent, own = dict(envelope.properties.headers), envelope.headers
    if b"task" not in sent:
        return
    fields, task_id = envelope.properties.fields, sent.get(b"id", _VOID)
    if not fields.get("message_id") and task_id[:1] == b"S" and len(task_id[5:]) <= 255:
        fields["message_id"] = task_id[5:]
    if own.replayed is not None:  # an operator has overruled its times
        return
    with suppress(InvalidBody):  # reading the call fails in the same way, and parks it
        eta, expires = read_times(sent)
        if eta and own.due is None:  # or else it is a retry's
            envelope.headers = own = own.replace(due=eta)
        if expires:
            envelope.headers = own.replace(expires=min(expires, own.expires or expires))


def read_times(sent: RawHeaders) -> tuple[int | None, int | None]:
    """Its `eta` and `expires`, in Unix ms. Raises `InvalidBody`."""
    return _read_time(sent, b"eta"), _read_time(sent, b"expires")


def read_header(sent: RawHeaders, name: bytes) -> object:
    raw = sent.get(name, _VOID)
    return None if raw == _VOID else tables.read(raw)


def _read_time(sent: RawHeaders, name: bytes) -> int | None:
    if not (value := read_header(sent, name)):
        return None
    try:
        moment = value if isinstance(value, datetime) else datetime.fromisoformat(str(value))
    except ValueError:
        raise InvalidBody(f"the task's {name.decode()} is not an ISO 8601 time") from None
    if moment.tzinfo is None:  # as Celery's worker reads it, whatever its `timezone`
        moment = moment.replace(tzinfo=UTC)
    rounded_up = -((_EPOCH - moment) // _MILLISECOND)
    return min(max(rounded_up, 1), LARGEST_NUMBER)
