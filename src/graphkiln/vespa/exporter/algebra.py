"""Builds the terms that Vespa evaluates well: map, join, reduce and concat.

Each operand's axes are tied to the result's, by the mapping in its `Use`.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

from graphkiln.ops.shape_rules import with_item
from graphkiln.vespa.exporter.terms import (
    Axes,
    Declaration,
    Dimension,
    Part,
    Placed,
    Precedes,
    Term,
    fresh_axes,
    number_text,
    present,
)

_PARAMETER = re.compile(r"\b([ab])\b")
_ONE_OPERATION = re.compile(r"\w+\(a(, b)?\)|\(-a\)|\(a \S+ \w\)")
_CONCATS_IN_A_TERM = 16


def with_cell(x: Placed, cell: str) -> Placed:
    """A term with no dimensions is a double, whatever cell type it stands for."""
    if x.term.cell == cell or not x.term.dimensions:
        return x
    axes = fresh_axes(x)
    return Placed(Term(["cell_cast(", x.use(axes), f", {cell})"], present(axes), cell), axes)


def filled(x: Placed, sizes: Sequence[int], cell: str) -> Placed:
    """With a dimension for each axis whose size is given as more than 1."""
    pairs = zip(fresh_axes(x), sizes, strict=True)
    axes = tuple(Dimension(size) if axis is None and size > 1 else axis for axis, size in pairs)
    added = [new for old, new in zip(x.axes, axes, strict=True) if old is None and new is not None]
    return Placed(repeated(x, axes, added, cell), axes) if added else x


def repeated(x: Placed, axes: Axes, added: Sequence[Dimension], cell: str) -> Term:
    """`x` under the dimensions in `axes`, which include those `added`."""
    parts: list[Part] = [x.use(axes)]
    if x.term.number is not None and added:
        parts = [Declaration(cell, added), "(", number_text(x.term.number), ")"]
    elif added:
        parts = ["(", Declaration(cell, added), "(1) * ", *parts, ")"]
    return Term(parts, present(axes), cell)


def cellwise(formula: str, operands: Sequence[Placed], cell: str) -> Placed:
    """A formula in `a`, or in `a` and `b`, for each cell. The operands have the same rank."""
    tensors = [x for x in operands if x.term.dimensions]
    if tensors and cell == "double" and all(x.term.cell != cell for x in tensors):
        return cellwise(formula, [with_cell(x, cell) for x in operands], cell)
    axes = fresh_axes(*operands)
    widest = "double" if any(x.term.cell == "double" for x in tensors) else "float"
    return with_cell(Placed(Term(_applied(formula, operands, axes), present(axes), widest), axes), cell)


def _applied(formula: str, operands: Sequence[Placed], axes: Axes) -> list[Part]:
    """The formula written on the tensors themselves, or else as the lambda of a map or a join."""
    named = dict(zip("ab", operands, strict=False))
    # Java mishandles a scalar to the left of a tensor, and simplifies a product with 0 to a scalar.
    is_scalar_first = not operands[0].term.dimensions and present(axes)
    is_times_zero = "*" in formula and any(x.term.number == 0 for x in operands)
    if not (is_scalar_first or is_times_zero) and _ONE_OPERATION.fullmatch(formula):
        return [named[piece].use(axes) if piece in named else piece for piece in _PARAMETER.split(formula)]
    numbers = {name: number_text(x.term.number) for name, x in named.items() if x.term.number is not None}
    if len(numbers) == len(named):
        del numbers["a"]
    free = [name for name in named if name not in numbers]
    body = _PARAMETER.sub(lambda found: numbers.get(found[0], found[0]), formula)
    arguments = [part for name in free for part in (named[name].use(axes), ", ")]
    body = body if body.startswith("(") else f"({body})"
    return ["map(" if len(free) == 1 else "join(", *arguments, f"f({','.join(free)}){body})"]


def select(condition: Placed, a: Placed, b: Placed, cell: str) -> Placed:
    """A join has two operands. Multiplying by the condition would let a NaN through from the unused side."""
    if b.term.number is not None:
        return cellwise(f"if(a, b, {number_text(b.term.number)})", [condition, a], cell)
    if a.term.number is not None:
        return cellwise(f"if(a, {number_text(a.term.number)}, b)", [condition, b], cell)
    sides = cellwise("if(a, b, 0)", [condition, a], cell), cellwise("if(a, 0, b)", [condition, b], cell)
    return cellwise("(a + b)", sides, cell)


def reduce(aggregator: str, x: Placed, shape: Sequence[int], reduced: Sequence[int], cell: str) -> Placed:
    x = filled(x, [size if axis in reduced else 1 for axis, size in enumerate(shape)], cell)
    own = fresh_axes(x)
    inner = present(own[axis] for axis in reduced)
    axes = tuple(None if axis in reduced else dimension for axis, dimension in enumerate(own))
    names = [part for dimension in inner for part in (", ", dimension)]
    parts: list[Part] = ["reduce(", x.use(own), f", {aggregator}", *names, ")"]
    return Placed(Term(parts, present(axes), cell, inner), axes)


def matmul(a: Placed, b: Placed, depth: int, cell: str) -> Placed:
    """The contracted dimension should sort last, for a contiguous inner loop, and the batch first."""
    a = with_cell(Placed(a.term, (*a.axes[:-1], None, a.axes[-1])), cell)
    b = with_cell(Placed(b.term, (*b.axes[:-2], None, b.axes[-1], b.axes[-2])), cell)
    if b.axes[-1] is None:
        a = filled(a, with_item((1,) * len(a.axes), len(a.axes) - 1, depth), cell)
    *axes, inner = own = fresh_axes(a, b)
    if inner is None:
        product = cellwise("(a * b)", [a, b], cell)
        return Placed(product.term, product.axes[:-1])
    work = math.prod(dimension.size for dimension in present(own))
    orders = [Precedes(dimension, inner, work) for dimension in present(axes)]
    batch_first = itertools.product(present(axes[:-2]), present(axes[-2:]))
    orders += [Precedes(*pair, work // 2) for pair in batch_first]
    parts: list[Part] = ["reduce(", *_applied("(a * b)", [a, b], own), ", sum, ", inner, ")"]
    return Placed(Term(parts, present(axes), cell, [inner], orders), tuple(axes))


def concat(operands: Sequence[Placed], lengths: Sequence[int], axis: int, cell: str) -> Placed:
    """Folds left. Every axis is tied, not only the one that is joined."""
    ones = (1,) * len(operands[0].axes)
    pairs = zip(operands, lengths, strict=True)
    result, *others = (filled(x, with_item(ones, axis, length), cell) for x, length in pairs)
    for start in range(0, len(others), _CONCATS_IN_A_TERM):
        group = others[start : start + _CONCATS_IN_A_TERM]
        joined = Dimension(sum(lengths[: start + len(group) + 1]))
        axes = with_item(fresh_axes(result, *group), axis, joined)
        parts: list[Part] = ["concat(" * len(group), result.use(axes)]
        parts += [part for x in group for part in (", ", x.use(axes), ", ", joined, ")")]
        has_cells = result.term.dimensions or group[0].term.dimensions  # two scalars make doubles
        result = with_cell(Placed(Term(parts, present(axes), cell if has_cells else "double"), axes), cell)
    return result
