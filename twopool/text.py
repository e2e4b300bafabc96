"""Showing text that came from others: bodies, errors, and names on the broker."""

import re

_PASSWORD = re.compile(r'(://[^\s:/@"]*):[^\s/"]*@')


def safe(text: str) -> str:
    """One line that a terminal shows and does not obey: control characters become escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1:***@", text)
