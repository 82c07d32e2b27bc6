"""Turns the names in a model into identifiers that are valid in a schema, and distinct."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable

_MAX_LENGTH = 64  # constants' names are also the names of files


class Identifiers:
    """Names that differ only in case count as the same, as they do on some file systems."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {name.lower() for name in reserved}
        self._tries: Counter[str] = Counter()

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(name.lower() for name in names)

    def new(self, name: str, prefix: str = "", *, unless: Container[str] = ()) -> str:
        """`unless` has words that are ruled out only as they are spelled there."""
        plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        words = re.findall(r"[A-Za-z0-9]+", plain[-_MAX_LENGTH:])
        stem = "_".join(filter(None, [prefix, *words])) or "value"
        stem = candidate = stem if stem[0].isalpha() else f"value_{stem}"
        while candidate.lower() in self._taken or candidate in unless:
            self._tries[stem] += 1
            candidate = f"{stem}_{self._tries[stem] + 1}"
        self._taken.add(candidate.lower())
        return candidate
