"""Einsum, as a series of matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TypeAlias

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, Value, dims
from graphkiln.ops.builder import Builder
from graphkiln.ops.shape_rules import common_dtype

# A label is a letter, or for an axis under an ellipsis its distance from the ellipsis' end: "-2", "-1".
Labels: TypeAlias = Sequence[str]
Term: TypeAlias = tuple[Value, Labels]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_TYPICAL_SIZE = 256  # stands for an unknown size when products are put in order
_SEARCHED_TERMS = 8  # among so many, the cheapest pair is multiplied first


def _labels(term: str, rank: int) -> Labels:
    if not (match := _TERM.fullmatch(term)):
        raise ModelError(f"{term!r} is not a valid term of the equation")
    head, ellipsis, tail = match.groups()
    hidden = rank - len(head) - len(tail) if ellipsis else 0
    return [*head, *map(str, range(-hidden, 0)), *tail]


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ModelError(f"the equation has {len(terms)} terms for {len(operands)} inputs")
    inputs = [_labels(term, x.rank) for term, x in zip(terms, operands, strict=True)]
    for term, labels, x in zip(terms, inputs, operands, strict=True):
        if len(labels) != x.rank:
            raise ModelError(f"the term {term!r} of the equation does not suit {x.type}")
    counts = Counter(itertools.chain.from_iterable(inputs))
    if not arrow:
        right = "..." + "".join(sorted(label for label in counts if label.isalpha() and counts[label] == 1))
    hidden = sum(not label.isalpha() for label in counts)
    output = _labels(right, len(right.replace("...", "")) + hidden)
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ModelError(
            f"the output {right!r} of the equation repeats a label, or has one that no input has"
        )
    return inputs, output


def _arranged(g: Builder, term: Term, order: Labels) -> Value:
    x, labels = term
    return g.transpose(x, [labels.index(label) for label in order])


def _simplified(g: Builder, x: Value, labels: Labels, sizes: dict[str, Dim]) -> Term:
    """Without axes that broadcast, and with only the diagonal where a label is repeated."""
    x = g.broadcast(
        x, [1 if size == 1 else sizes[label] for label, size in zip(labels, x.shape, strict=True)]
    )
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    x, distinct = g.reshape(x, [sizes[label] for label in labels]), list(dict.fromkeys(labels))
    if distinct != labels:
        shape = [sizes[label] for label in distinct]
        x = g.gather(x, 0, *(g.positions(shape, distinct.index(label)) for label in labels))
    return x, distinct


def _summed(g: Builder, term: Term, kept: Collection[str]) -> Term:
    x, labels = term
    if not (axes := [axis for axis, label in enumerate(labels) if label not in kept]):
        return term
    return g.squeeze(g.reduce("add", g.widen(x), axes), axes), [label for label in labels if label in kept]


def _product(g: Builder, a: Term, b: Term, kept: Collection[str], sizes: dict[str, Dim]) -> Term:
    a, b = _summed(g, a, {*kept, *b[1]}), _summed(g, b, {*kept, *a[1]})
    rows, columns = [x for x in a[1] if x not in b[1]], [x for x in b[1] if x not in a[1]]
    batch, inner = [x for x in a[1] if x in b[1] and x in kept], [x for x in a[1] if x not in kept]

    def matrices(term: Term, *groups: Labels) -> Value:
        merged = (dims.product(sizes[label] for label in group) for group in groups)
        order = [*batch, *itertools.chain.from_iterable(groups)]
        return g.reshape(_arranged(g, term, order), (*(sizes[label] for label in batch), *merged))

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    product = g.matmul(left, right, left.dtype.wide) if inner else g.widen(left) * g.widen(right)
    labels = [*batch, *rows, *columns]
    return g.reshape(product, [sizes[label] for label in labels]), labels


def einsum(g: Builder, first: Value, *rest: Value, equation: str) -> Value:
    operands = first, *rest
    dtype = common_dtype(*(x.tensor for x in operands))
    inputs, output = _parse(equation, operands)
    sizes: dict[str, Dim] = {}
    for x, labels in zip(operands, inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = g.broadcast_shape([sizes.get(label, 1)], [size])
    terms = [_simplified(g, x, labels, sizes) for x, labels in zip(operands, inputs, strict=True)]

    def work(pair: tuple[int, int]) -> int:
        involved = (sizes[label] for label in {*terms[pair[0]][1], *terms[pair[1]][1]})
        return math.prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in involved)

    while len(terms) > 1:
        i, j = min(itertools.combinations(range(min(len(terms), _SEARCHED_TERMS)), 2), key=work)
        b, a = terms.pop(j), terms.pop(i)
        terms.insert(0, _product(g, a, b, set(output).union(*(labels for _, labels in terms)), sizes))
    result = _summed(g, terms[0], output)
    y = _arranged(g, result, [label for label in output if label in result[1]])
    return g.cast(g.reshape(y, [sizes[label] for label in output]), dtype)
