"""Evaluates a schedule's expressions over a tile of positions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from graphkiln.ir import Dim, DType, Origin, dims
from graphkiln.ops.indexing import OUT_OF_RANGE
from graphkiln.ops.shape_rules import with_item
from graphkiln.schedule.expressions import Apply, Expression, Literal, Load, Result, walk
from graphkiln.schedule.formulas import Formula
from graphkiln.targets.gpu import functions
from graphkiln.targets.gpu.conversions import cast, decode, encode, literal, memory_type
from graphkiln.targets.gpu.small_floats import TRITON_NAMES
from graphkiln.targets.gpu.writer import Writer


class Side(NamedTuple):
    """One side of a tile: `length` positions in a row, counted through some consecutive axes."""

    first_axis: int
    length: int
    coordinates: Sequence[str]  # a vector for each of the axes
    mask: str
    scalars: int = 0  # so many of the first coordinates are the same all along it, and are not vectors

    @staticmethod
    def of(k: Writer, hint: str, first_axis: int, sizes: Sequence[Dim], start: str, length: int) -> Side:
        steps = f"tl.arange(0, {length})"
        numbers = k.let(hint, steps if start == "0" else f"{start} + {steps}")
        mask = k.let(f"{hint}_mask", f"{numbers} < {k.size(dims.product(sizes), f'{hint}_count')}")
        return Side(first_axis, length, k.unravel(hint, numbers, sizes), mask)

    @staticmethod
    def block(k: Writer, hint: str, first_axis: int, sizes: Sequence[Dim], block: str, length: int) -> Side:
        """A block that has at least one position in range. If all blocks are full, it needs no mask."""
        side = Side.of(k, hint, first_axis, sizes, "0" if block == "0" else f"{block} * {length}", length)
        if dims.product(sizes) % length == 0:
            return side._replace(mask=k.let("all", literal(True, DType.BOOL, (length,))))
        return side

    @staticmethod
    def stretch(k: Writer, hint: str, first_axis: int, sizes: Sequence[Dim], block: str, length: int) -> Side:
        """As `block`. If it cannot cross the end of the last axis, only that coordinate is a vector."""
        side = Side.block(k, hint, first_axis, sizes, block, length)
        if len(sizes) == 1 or sizes[-1] % length != 0:
            return side
        *outer, inner = k.unravel(f"{hint}_block", block, [*sizes[:-1], sizes[-1] // length])
        last = k.let(hint, f"{inner} * {length} + tl.arange(0, {length})")
        return side._replace(coordinates=[*outer, last], scalars=len(outer))

    def along(self, first_axis: int) -> Side:
        return self._replace(first_axis=first_axis)

    def at(self, axis: int, coordinate: str) -> Side:
        return self._replace(coordinates=with_item(self.coordinates, axis - self.first_axis, coordinate))


class Term(NamedTuple):
    """A value, and the sides that it varies along. It has length 1 on the others."""

    text: str
    sides: frozenset[int] = frozenset()


class Tile:
    """`leading` gives the coordinates of the first axes. Any that neither it nor a side gives are 0."""

    def __init__(self, k: Writer, *sides: Side, leading: Sequence[str] = ()) -> None:
        self.k, self.sides, self.leading = k, sides, leading
        self.shape = tuple(side.length for side in sides)
        self._all = frozenset(range(len(sides)))
        self._masks = [self.placed(number, side.mask) for number, side in enumerate(sides)]
        self._values: dict[Expression, Term] = {}

    def within(self, positions: Iterable[Formula], limits: Iterable[Dim]) -> Tile:
        """Leave out the elements at which a position, such as a window's, is not in `[0, limit)`."""
        for position, limit in zip(positions, limits, strict=True):
            at = self._number(position.load, self.k.index_type)
            inside = self.k.let("inside", f"({at.text} >= 0) & ({at.text} < {self.k.size(limit, 'limit')})")
            self._masks.append(Term(inside, at.sides))
        return self

    def restrict(self, condition: str) -> Tile:
        """Leave out the elements where a condition of the tile's whole shape is false."""
        self._masks.append(Term(condition, self._all))
        return self

    def only_if(self, condition: str) -> Tile:
        """Leave out every element unless a scalar is true. Even a load that varies along no side obeys it."""
        ones = literal(True, DType.BOOL, (1,) * len(self.sides))
        self._masks.append(Term(self.k.let("allowed", f"tl.where({condition}, {ones}, False)")))
        return self

    @property
    def mask(self) -> str:
        return self._mask(self._all)

    def placed(self, side: int, vector: str) -> Term:
        """A vector along one side."""
        subscript = ", ".join(":" if other == side else "None" for other in range(len(self.sides)))
        return Term(f"{vector}[{subscript}]" if len(self.sides) > 1 else vector, frozenset([side]))

    def value(self, formula: Formula, result: str | None = None) -> str:
        """In the tile's whole shape. `result` is what `Result` stands for, and has that shape too."""
        return self._spread(self._evaluate(formula.expression, result))

    def filled(self, formula: Formula, fill: Any, result: str | None = None) -> str:
        """With `fill` in place of the elements that are left out."""
        value = self._evaluate(formula.expression, result)
        if fill == 0 and formula.is_stored and value.sides == self._all:
            return value.text
        return self.k.let("value", f"tl.where({self.mask}, {value.text}, {literal(fill, formula.dtype)})")

    def filled_as_stored(self, formula: Formula) -> str:
        """In its own type, however narrow, with zeros in place of the elements that are left out."""
        float8 = TRITON_NAMES.get(formula.dtype)
        if formula.is_stored and (raw := self._read(formula.load, float8)).sides == self._all:
            return raw.text
        encoded = encode(self.k, self.filled(formula, 0), formula.dtype)
        return self.k.let("raw", f"{encoded}.to({float8}, bitcast=True)") if float8 else encoded

    def position(self, index: Formula, size: Dim, origin: Origin) -> str:
        """An index counted from the front. Elements where it is out of range are reported, and left out."""
        position, inside = self._checked(self._evaluate(index.expression), index.dtype, size, origin)
        self._masks.append(inside)
        return self._spread(position)

    def address(self, formula: Formula) -> str:
        """Triton 3.7's interpreter cannot store through a pointer that is only broadcast."""
        at = self._sum("address", self._terms(formula.load))
        if at.sides == self._all:
            return at.text
        return self.k.let("address", f"{at.text} + {literal(0, DType.INT32, self.shape)}")

    def store(self, destination: Formula, formula: Formula, result: str | None = None) -> None:
        raw = self._stored_form(formula.expression, result)
        self.k.line(f"tl.store({self.address(destination)}, {raw.text}, mask={self.mask or None})")

    def put(self, destination: Formula, value: str) -> None:
        self._values.pop(Result(destination.dtype), None)  # it may stand for what was put before
        self.store(destination, Formula(destination.shape, Result(destination.dtype)), value)

    def _spread(self, value: Term) -> str:
        if value.sides == self._all:
            return value.text
        return self.k.let("spread", f"tl.broadcast_to({value.text}, {self.shape})")

    def _as_block(self, value: Term) -> Term:
        """The interpreter mistakes the type of a comparison of two scalars, so a tile holds none."""
        if value.sides or not self.sides:
            return value
        return Term(self.k.let("uniform", f"tl.broadcast_to({value.text}, {(1,) * len(self.sides)})"))

    def _mask(self, sides: frozenset[int], *more: Term) -> str:
        masks = [mask for mask in (*self._masks, *more) if mask.sides <= sides]
        return self._joined("mask", " & ", masks).text

    def _joined(self, hint: str, operator: str, terms: Sequence[Term]) -> Term:
        """The terms that a loop does not change are joined first, and so outside it."""
        text = ""
        ordered = sorted((self.k.depth_of(term.text), at, term.text) for at, term in enumerate(terms))
        for _, group in itertools.groupby(ordered, lambda entry: entry[0]):
            text = self.k.let(hint, operator.join(filter(None, [text, *(entry[2] for entry in group)])))
        return Term(text, frozenset().union(*(term.sides for term in terms)))

    def _sum(self, hint: str, terms: Sequence[Term]) -> Term:
        return self._joined(hint, " + ", terms)

    def _terms(self, load: Load, convert: str = "{}") -> list[Term]:
        """What adds up to a load's address, lookups aside."""
        k = self.k

        def steps(first_axis: int, coordinates: Sequence[str]) -> list[str]:
            moving = enumerate(zip(coordinates, load.strides[first_axis:], strict=False), first_axis)
            return [
                convert.format(at)
                + ("" if stride == 1 else f" * {k.size(stride, 'stride', (load.strides, axis))}")
                for axis, (at, stride) in moving
                if stride != 0 and at != "0"
            ]

        terms = [Term(k.pointer(load.buffer))] if load.buffer else []
        terms += [Term(k.argument(load.offset, "offset"))] if load.offset != 0 else []
        terms += map(Term, steps(0, self.leading))
        for number, side in enumerate(self.sides):
            terms += map(Term, steps(side.first_axis, side.coordinates[: side.scalars]))
            if along := steps(side.first_axis + side.scalars, side.coordinates[side.scalars :]):
                terms.append(self.placed(number, k.let("offsets", " + ".join(along))))
        return terms

    def _number(self, load: Load, dtype: DType, lookups: Sequence[Term] = ()) -> Term:
        convert = f"tl.cast({{}}, tl.{dtype})"
        terms = [*self._terms(load, "{}" if dtype is self.k.index_type else convert), *lookups]
        total = self._sum("number", terms or [Term("0")])
        return total if total.sides else self._as_block(Term(convert.format(total.text)))

    def _evaluate(self, root: Expression, result: str | None = None) -> Term:
        for part in walk(root):
            if isinstance(part, Result):
                assert result is not None
                self._values[part] = Term(result, self._all)
            elif part not in self._values:
                self._values[part] = self._compute(part)
        return self._values[root]

    def _compute(self, part: Load | Literal | Apply) -> Term:
        k = self.k
        if isinstance(part, Literal):
            return Term(k.let("constant", literal(part.value, part.dtype, (1,) * len(self.sides))))
        if isinstance(part, Load):
            raw = self._read(part)
            return Term(decode(k, raw.text, part.dtype), raw.sides)
        operands, source = [self._values[x] for x in part.operands], part.operands[-1]
        if part.function == "cast":
            text = cast(k, operands[0].text, source.dtype, part.dtype)
        elif part.function == "bitcast":
            bits = self._stored_form(source, operands[0].text).text
            recast = k.let("raw", f"{bits}.to(tl.{memory_type(part.dtype)}, bitcast=True)")
            text = decode(k, recast, part.dtype)
        else:
            text = functions.apply(k, part.function, source.dtype, *(x.text for x in operands))
        return Term(text, frozenset().union(*(x.sides for x in operands)))

    def _stored_form(self, root: Expression, result: str | None) -> Term:
        """What is only being moved is not converted there and back."""
        if isinstance(root, Load):
            for index in root.operands:
                self._evaluate(index, result)
            return self._read(root)
        is_narrowing = (
            isinstance(root, Apply) and root.function == "cast" and root.dtype is not root.dtype.wide
        )
        source = root.operands[0] if is_narrowing and root.operands[0].dtype.is_float else root
        value = self._values.get(source) or self._evaluate(source, result)
        return Term(encode(self.k, value.text, root.dtype, source.dtype), value.sides)

    def _read(self, load: Load, float8: str | None = None) -> Term:
        """With `float8`, bytes are loaded as that Triton type, and so can go straight to shared memory."""
        k, moves, checks = self.k, [], []
        for lookup in load.lookups:
            index = self._values[lookup.index]
            at, inside = self._checked(index, lookup.index.dtype, lookup.size, lookup.origin)
            position = at.text if load.buffer else f"{at.text}.to(tl.int64)"
            moves.append(Term(f"{position} * {k.size(lookup.stride, 'stride')}", at.sides))
            checks.append(inside)
        if load.buffer is None:
            return self._number(load, DType.INT64, moves)
        address = self._as_block(self._sum("address", self._terms(load) + moves))
        mask = self._mask(address.sides, *checks)
        pointer, zero = (
            (f"{address.text}.to(tl.pointer_type({float8}))", 0.0) if float8 else (address.text, 0)
        )
        text = f"tl.load({pointer}, mask={mask}, other={zero})" if mask else f"tl.load({pointer})"
        return Term(k.let("loaded", text, reads_memory=True), address.sides)

    def _checked(self, index: Term, dtype: DType, size: Dim, origin: Origin) -> tuple[Term, Term]:
        """The index counted from the front, and whether it is in range."""
        k, length = self.k, self.k.size(size, "limit")
        given = position = k.let("index", f"{index.text}.to(tl.int64)")
        if dtype.kind == "signed":
            position = k.let("index", f"tl.where({given} < 0, {given} + {length}, {given})")
        inside = k.let("inside", f"({position} >= 0) & ({position} < {length})")
        outside = self._mask(index.sides, Term(f"({inside} == 0)"))
        report(k, origin, OUT_OF_RANGE, outside, given, length)
        return Term(k.let("index", k.index(position)), index.sides), Term(inside, index.sides)


def report(k: Writer, origin: Origin, message: str, condition: str, first: str, second: str = "0") -> None:
    """Make the run fail where a condition holds. The number `first` has the condition's shape."""
    words = k.let("words", f"{k.fault(origin, message)} + {first} * 0")
    k.line(f"tl.store({words}, {second} + 1, mask={condition})")
    k.line(f"tl.store({words} + 1, {first}, mask={condition})")
