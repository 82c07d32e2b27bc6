"""TfIdfVectorizer. The counting is interpreted."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Array, DType, TensorType, Value
from graphkiln.ops import Builder
from graphkiln.ops.opaque import interpret


@importer("TfIdfVectorizer")
def tf_idf(
    g: Builder,
    x: Value,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    pool = pool_strings if x.dtype is DType.STRING else pool_int64s
    if x.rank not in (1, 2) or not pool:
        raise ModelError("it needs an input of rank 1 or 2, and a pool of the input's type")
    grams = list(_pooled_grams(pool, ngram_counts))
    if len(grams) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise ModelError(f"ngram_indexes must have a place for each of the {len(grams)} n-grams")
    columns, width = dict(zip(grams, ngram_indexes, strict=True)), max(ngram_indexes) + 1
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)

    def count(tokens: Array) -> Array:
        rows = np.atleast_2d(tokens).tolist()
        counts = np.zeros((len(rows), width), np.float32)
        for row, totals in zip(rows, counts, strict=True):
            found = [columns[gram] for gram in _grams(row, lengths, max_skip_count) if gram in columns]
            np.add.at(totals, found, 1)
        return counts.reshape(*tokens.shape[:-1], width)

    (counts,) = interpret(g, count, [x], TensorType(DType.FLOAT32, (*x.shape[:-1], width)))
    counts = g.apply("min", counts, 1) if mode == "IDF" else counts
    if mode == "TF" or not weights:
        return counts
    by_column = np.ones(width, np.float32)
    by_column[ngram_indexes] = weights
    return counts * by_column


def _pooled_grams(pool: Sequence[Hashable], starts: Sequence[int]) -> Iterator[tuple[Hashable, ...]]:
    """The pool holds the 1-grams, then the 2-grams, and so on. `starts` says where each kind begins."""
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ModelError(f"ngram_counts {list(starts)} do not suit a pool of {len(pool)}")
        yield from (tuple(pool[at : at + length]) for at in range(start, end, length))


def _grams(tokens: list[Hashable], lengths: range, max_skip: int) -> Iterator[tuple[Hashable, ...]]:
    for length in lengths:
        for stride in range(1, min(max_skip, len(tokens)) + 2) if length > 1 else [1]:
            yield from zip(*(tokens[offset * stride :] for offset in range(length)), strict=False)
