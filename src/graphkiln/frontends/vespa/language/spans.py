"""Stretches of text that know where they came from, for errors with a line and a column."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from graphkiln.errors import ModelError

# An escaped quote starts no string, or a line of them would be searched to its end from each.
STRING = r"""(?<!\\)(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""

_STRING_OR_COMMENT = re.compile(rf"{STRING}|(#[^\r\n]*)")


class LocatedError(ModelError):
    """An error whose message already says where it is."""


@dataclass(frozen=True, eq=False, slots=True)
class Span:
    """`whole[start:end]`, where `whole` is a file or an expression with its comments blanked out."""

    name: str
    whole: str
    start: int
    end: int

    @staticmethod
    def of(text: str, name: str = "") -> Span:
        blanked = _STRING_OR_COMMENT.sub(lambda found: " " * len(found[1]) if found[1] else found[0], text)
        return Span(name, blanked, 0, len(blanked))

    @property
    def text(self) -> str:
        return self.whole[self.start : self.end].strip()

    def part(self, start: int, end: int) -> Span:
        """The offsets count from the start of the whole text."""
        return Span(self.name, self.whole, start, end)

    def error(self, cause: object) -> LocatedError:
        line = self.whole.count("\n", 0, self.start) + 1
        column = self.start - self.whole.rfind("\n", 0, self.start)
        return LocatedError(f"{self.name}{', ' if self.name else ''}line {line}, column {column}: {cause}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Errors in this block that have no place of their own get this one."""
        try:
            yield
        except LocatedError:
            raise
        except ModelError as error:
            raise self.error(error) from None
