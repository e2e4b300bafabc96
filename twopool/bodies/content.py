"""Undoing the compression and the charset that a message's properties declare."""

import codecs
import re
import zlib
from contextlib import suppress
from email.message import Message as MimeHeaders
from functools import lru_cache
from typing import Any, NamedTuple

from twopool.errors import InvalidBody

LARGEST_INFLATED = 64 << 20
MOST_STREAMS = 100


# These two come first in a delivery's raw properties, so the rest need not be parsed.
_HAS_TYPE, _HAS_ENCODING = 0x80, 0x40
_SEMICOLON = ord(";")

_COMPRESSIONS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "deflate"}
# Celery's library names it in a header. What it calls gzip is zlib's format.
KOMBU_COMPRESSIONS = {
    "application/x-gzip": "deflate",
    "application/x-bz2": "bzip2",
    "application/x-lzma": "lzma",
}
_kombu_header = re.compile(rb"\x0bcompressionS\0\0\0.(application/x-(?:gzip|bz2|lzma))").search
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_READ_AS_UTF8 = ("utf-8", "utf-8-sig", "ascii")
# Python's own codecs, which are no charsets. The first two take quadratic time.
_NOT_CHARSETS = ("punycode", "idna", "unicode-escape", "raw-unicode-escape", "undefined")


class Content(NamedTuple):
    """How a body differs from plain UTF-8."""

    compression: str | None = None
    charset: str | None = None


PLAIN = Content()


def declared(properties: bytes) -> Content:
    """What a delivery's raw properties say of its body."""
    flags = properties[0]
    if not flags & _HAS_ENCODING and _SEMICOLON not in properties:
        return PLAIN
    content_type = encoding = b""
    at = 2
    if flags & _HAS_TYPE:
        content_type = properties[3 : 3 + int.from_bytes(properties[2:3])]
        at = 3 + len(content_type)
    if flags & _HAS_ENCODING:
        encoding = properties[at + 1 : at + 1 + int.from_bytes(properties[at : at + 1])]
    content = content_of(content_type, encoding)
    if encoding and not content.compression and (header := _kombu_header(properties)):
        return content._replace(compression=KOMBU_COMPRESSIONS[header[1].decode()])
    return content


@lru_cache(maxsize=256)
def content_of(content_type: bytes, content_encoding: bytes) -> Content:
    """Spring and Celery name the charset in `content_encoding`, as in "gzip, UTF-8"."""
    mime = MimeHeaders()
    mime["content-type"] = content_type.decode("latin-1")
    names = content_encoding.decode("latin-1").lower().replace(":", ",").split(",")
    names = [name.strip() for name in names]
    compression = next(filter(None, map(_COMPRESSIONS.get, names)), None)
    charset = mime.get_content_charset() or next(filter(_codec, names), "utf-8")
    return Content(compression, None if _codec(charset) in _READ_AS_UTF8 else charset)


def as_utf8(body: bytes, properties: bytes) -> bytes:
    """The body as plain UTF-8, with no byte-order mark."""
    if properties[0] & _HAS_ENCODING or _SEMICOLON in properties:  # spares most bodies a call
        compression, charset = declared(properties)
        if compression:
            body = inflate(body, compression)
        if charset:
            body = _transcode(body, charset)
    return body.removeprefix(codecs.BOM_UTF8)


def _codec(charset: str) -> str | None:
    try:
        "".encode(charset)  # refuses codecs that are not for text, such as base64
        name = codecs.lookup(charset).name
    except (LookupError, ValueError):
        return None
    return None if name in _NOT_CHARSETS else name


def inflate(body: bytes, compression: str) -> bytes:
    """A body may be several streams in a row. `gzip` would take seconds over a million of them."""
    parts, room = [], LARGEST_INFLATED
    for _ in range(MOST_STREAMS):
        stream, corrupt = _decompressor(compression)
        with suppress(corrupt):
            parts.append(stream.decompress(body, room + 1))
            room -= len(parts[-1])
        if room < 0:
            raise InvalidBody(f"the body inflates past the limit of {LARGEST_INFLATED >> 20} MiB")
        if not stream.eof:
            raise InvalidBody(f"the body is not {compression}, as the message declares")
        if not (body := stream.unused_data):
            return b"".join(parts)
    raise InvalidBody(f"the body has more than {MOST_STREAMS} {compression} streams")


def _decompressor(compression: str) -> tuple[Any, type[Exception]]:
    """With its error. A Python may be built without the last two modules."""
    if compression in _WINDOW_BITS:
        return zlib.decompressobj(_WINDOW_BITS[compression]), zlib.error
    if compression == "bzip2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    import lzma

    return lzma.LZMADecompressor(memlimit=2 * LARGEST_INFLATED), lzma.LZMAError


def _transcode(body: bytes, charset: str) -> bytes:
    if _codec(charset) is None:
        raise InvalidBody(f"the message declares an unknown charset, {charset!r}")
    try:
        return body.decode(charset).encode()
    except ValueError:
        raise InvalidBody(f"the body is not {charset}, as the message declares") from None
