"""Tokenizer, with which scikit-learn's text pipelines begin. It is interpreted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.frontends.onnx.operators.strings import compiled_pattern, require_text, utf8
from graphkiln.ir import Array, DType, Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import require_positive
from graphkiln.ops.opaque import OpenTensor, interpret

_START, _END = "\x02", "\x03"  # ASCII's "start of text" and "end of text"


@microsoft("Tokenizer")
def tokenizer(
    g: Builder,
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Value:
    tokens_of = _splitter(separators, tokenexp, mincharnum)

    def tokenize(texts: Array) -> Array:
        rows = [list(tokens_of(text)) for text in texts.flat]
        if mark and any(rows):
            rows = [[_START, *row, _END] for row in rows]
        width = max(map(len, rows), default=0)
        padded = [row + [pad_value] * (width - len(row)) for row in rows]
        return np.array(padded, object).reshape(*texts.shape, width)

    return interpret(g, tokenize, [require_text(x)], OpenTensor(DType.STRING, (*x.shape, None)))[0]


def _splitter(separators: Sequence[str], tokenexp: str, shortest: int) -> Callable[[str], Iterator[str]]:
    require_positive(mincharnum=shortest)
    if list(separators) == [""] or (not separators and tokenexp == "."):
        if shortest > 1:
            raise ModelError(f"mincharnum is {shortest}, but each token is one character")
        return iter
    if separators:
        return partial(_separated, [compiled_pattern(text, longest=True) for text in separators], shortest)
    if not tokenexp:
        raise ModelError("it needs separators or a tokenexp")
    return partial(_matches, compiled_pattern(tokenexp, longest=True), shortest)


# RE2 works on UTF-8. Given a `str`, its wrapper would encode all of the text again for each search.


def _matches(pattern: Any, shortest: int, text: str) -> Iterator[str]:
    encoded, at = utf8(text), 0
    while at < len(encoded) and (match := pattern.search(encoded, at)):
        start, end = match.span()
        token = _decoded(encoded[start:end])
        if len(token) >= shortest:
            yield token
            at = end
        else:
            at = _next_character(encoded, start)


def _separated(patterns: Sequence[Any], shortest: int, text: str) -> Iterator[str]:
    """Each separator in turn splits what the earlier ones left."""
    pieces = [utf8(text)]
    for pattern in patterns:
        parts = (part for piece in pieces for part in _split(pattern, piece))
        pieces = [part for part in parts if len(_decoded(part)) >= shortest]
    return map(_decoded, pieces)


def _split(pattern: Any, encoded: bytes) -> Iterator[bytes]:
    """As in ONNX Runtime, an empty match takes the next character for a separator."""
    at = 0
    while at < len(encoded) and (match := pattern.search(encoded, at)):
        start, end = match.span()
        yield encoded[at:start]
        at = end if end > start else _next_character(encoded, start)
    yield encoded[at:]


def _next_character(encoded: bytes, at: int) -> int:
    at += 1
    while at < len(encoded) and encoded[at] >> 6 == 0b10:  # these bits mark a character's later bytes
        at += 1
    return at


def _decoded(encoded: bytes) -> str:
    """Only a pattern that matches single bytes can cut a character in two."""
    return encoded.decode(errors="replace")
