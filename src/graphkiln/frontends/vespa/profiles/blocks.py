"""Splits the text of a schema into statements, without looking inside those that nobody asks about."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from graphkiln.frontends.vespa.language.spans import STRING, Span

_MARK = re.compile(rf"{STRING}|[()\[\]{{}}:\n]")
_BRACE = re.compile(rf"{STRING}|[{{}}]")
_SPACE = re.compile(r"\s*")
_WORD_END = re.compile(r"[^\w-]")


@dataclass(frozen=True)
class Statement:
    """`head`, `head: value` or `head { body }`."""

    head: Span
    value: Span | None = None
    body: Span | None = None

    @property
    def keyword(self) -> str:
        return _WORD_END.split(self.head.text, 1)[0]

    def match(self, pattern: str, form: str) -> re.Match[str]:
        if found := re.fullmatch(pattern, self.head.text, re.DOTALL):
            return found
        raise self.head.error(f"expected {form}, not {self.head.text[:60]!r}")

    def block(self) -> Iterator[Statement]:
        if self.body is None:
            raise self.head.error(f"{self.keyword} needs a block in braces")
        return statements(self.body)


def statements(span: Span) -> Iterator[Statement]:
    text, position = span.whole, span.start
    while (start := _after_space(span, position)) < span.end:
        head = span.part(start, _find(span, start, ":{\n"))
        mark = _after_space(span, head.end)
        if text.startswith(":", mark, span.end):
            first = _after_space(span, mark + 1)
            position = _find(span, first, "\n")
            yield Statement(head, value=span.part(first, position))
        elif text.startswith("{", mark, span.end):
            position = _closing_brace(span, mark) + 1
            yield Statement(head, body=span.part(mark + 1, position - 1))
        else:
            position = head.end
            yield Statement(head)


def _after_space(span: Span, position: int) -> int:
    found = _SPACE.match(span.whole, position, span.end)
    return found.end() if found else span.end


def _find(span: Span, start: int, stops: str) -> int:
    """The first of `stops` that is outside brackets and strings, or else the end."""
    opened: list[re.Match[str]] = []
    for found in _MARK.finditer(span.whole, start, span.end):
        mark = found[0]
        if mark in stops and not opened:
            return found.start()
        if mark in "([{":
            opened.append(found)
        elif mark in ")]}" and opened:
            opened.pop()
        elif mark == "}":
            raise span.part(*found.span()).error("this brace closes nothing")
    if opened:
        raise span.part(*opened[-1].span()).error("this bracket is never closed")
    return span.end


def _closing_brace(span: Span, opening: int) -> int:
    depth = 0
    for found in _BRACE.finditer(span.whole, opening, span.end):
        depth += (found[0] == "{") - (found[0] == "}")
        if depth == 0:
            return found.start()
    raise span.part(opening, span.end).error("this brace is never closed")
