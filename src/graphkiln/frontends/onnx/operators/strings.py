"""Operators on text. They are interpreted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Array, DType, TensorType, Value
from graphkiln.ops import Builder
from graphkiln.ops.opaque import OpenTensor, interpret


@importer("StringConcat")
def string_concat(g: Builder, a: Value, b: Value) -> Value:
    shape = g.broadcast_shape(require_text(a).shape, require_text(b).shape)
    return interpret(g, np.add, [g.broadcast(x, shape) for x in (a, b)], TensorType(DType.STRING, shape))[0]


@importer("RegexFullMatch")
def regex_full_match(g: Builder, x: Value, *, pattern: str) -> Value:
    regex = compiled_pattern(pattern)
    matches = np.frompyfunc(lambda text: regex.fullmatch(utf8(text)) is not None, 1, 1)
    return interpret(g, matches, [require_text(x)], TensorType(DType.BOOL, x.shape))[0]


def compiled_pattern(pattern: str, *, longest: bool = False) -> Any:
    """ONNX specifies RE2, which unlike Python's `re` takes time linear in the text."""
    import re2

    options = re2.Options()
    options.log_errors, options.never_capture, options.longest_match = False, True, longest
    try:
        return re2.compile(utf8(pattern), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ModelError(f"cannot use the pattern {pattern!r:.80}: {cause:.80}") from None


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@importer("StringSplit")
def string_split(g: Builder, x: Value, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Value, ...]:
    def split(texts: Array) -> tuple[Array, Array]:
        rows: list[list[str]] = [
            text.split(delimiter or None, maxsplit) if text else [] for text in texts.flat
        ]
        width = max(map(len, rows), default=0)
        padded = np.array([row + [""] * (width - len(row)) for row in rows], object)
        return padded.reshape(*texts.shape, width), np.reshape([len(row) for row in rows], texts.shape)

    pieces, counts = OpenTensor(DType.STRING, (*x.shape, None)), TensorType(DType.INT64, x.shape)
    return interpret(g, split, [require_text(x)], pieces, counts)


@importer("StringNormalizer")
def string_normalizer(
    g: Builder,
    x: Value,
    *,
    case_change_action: Literal["NONE", "LOWER", "UPPER"] = "NONE",
    is_case_sensitive: int = 0,
    stopwords: Sequence[str] = (),
) -> Value:
    if x.rank not in (1, 2):
        raise ModelError(f"the input must have rank 1 or 2, not {x.rank}")
    row = (1,) * (x.rank - 1)
    x = g.with_shape(require_text(x), (*row, x.shape[-1]), "the number of rows and 1")
    change: Any = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}[case_change_action]
    key: Any = str if is_case_sensitive else str.lower
    dropped = set(map(key, stopwords))

    def normalise(words: Array) -> Array:
        kept = [change(word) for word in words.flat if key(word) not in dropped]
        return np.array(kept or [""], object).reshape(*row, -1)

    return interpret(g, normalise, [x], OpenTensor(DType.STRING, (*row, None)))[0]


def require_text(x: Value) -> Value:
    if x.dtype is not DType.STRING:
        raise ModelError(f"expected strings, not {x.dtype}")
    return x
