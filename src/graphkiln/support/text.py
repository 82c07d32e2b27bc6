"""How names and values appear in messages."""

from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """Names and paths may hold line breaks, or codes that a terminal would obey. These become escapes."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def first_few(items: Sequence[str], count: int) -> str:
    others = f" and {len(items) - count} more" if len(items) > count else ""
    return ", ".join(items[:count]) + others


def type_of(value: Any) -> str:
    if not hasattr(value, "dtype"):
        return type(value).__name__
    return f"{'string' if value.dtype.kind in 'OU' else value.dtype}{list(value.shape)}"
