"""Evaluates a schedule's expressions along one axis, a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from graphkiln.ir import Dim, DType, Origin
from graphkiln.ops.indexing import OUT_OF_RANGE
from graphkiln.ops.shape_rules import with_item
from graphkiln.schedule.expressions import Apply, Expression, Literal, Load, Lookup, Result, loads, walk
from graphkiln.schedule.formulas import Formula
from graphkiln.targets.cpu.emit import SCALAR, Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.emit.conversions import cast, decode, encode, memory_type, register_type
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE, INSTRUCTIONS
from graphkiln.targets.cpu.emit.tables import look_up_bytes
from graphkiln.targets.cpu.isa.machine import CACHE_LINE
from graphkiln.targets.cpu.kernels.strided import load_strided, store_strided
from graphkiln.targets.cpu.kernels.writer import Writer

Given = Mapping[Expression, Val]


class Line:
    """The elements of some expressions that share all coordinates but one.

    What does not vary along the axis is computed once, here, and stays scalar.
    """

    def __init__(self, k: Writer, position: Sequence[Int], axis: int, *roots: Expression) -> None:
        self.k, self.axis = k, axis
        origin = with_item(position, axis, 0)
        self._fixed: dict[Expression, Val] = {}
        self._offsets: dict[Load, Int] = {}
        self._starts: dict[Load, Pointer] = {}
        for part in walk(*roots):
            is_fixed = not isinstance(part, Result) and all(x in self._fixed for x in part.operands)
            if isinstance(part, Load):
                is_fixed &= part.strides[axis] == 0
                self._locate(part, origin)
            if is_fixed:
                self._fixed[part] = self._compute(part, self._fixed, 0, SCALAR)

    def value(self, root: Expression, index: Int, lanes: Lanes, given: Given | None = None) -> Val:
        """`given` supplies the values of some subexpressions."""
        return self._values(root, index, lanes, given or {})[root].spread(lanes.width)

    def reader(self, root: Expression) -> Callable[[Int, Lanes], Val]:
        return partial(self.value, root)

    def stored_form(self, root: Expression, index: Int, lanes: Lanes, given: Given | None = None) -> Val:
        """The value as memory holds it. What is only being moved is not converted there and back."""
        given = given or {}
        if isinstance(root, Load) and root.buffer and root not in given and root not in self._fixed:
            values = {x: self.value(x, index, lanes, given) for x in root.operands}
            return self._read(root, values, index, lanes).spread(lanes.width)
        if isinstance(root, Apply) and root.function == "cast" and root.dtype.is_float:
            source = self.value(root.operands[0], index, lanes, given)
            if source.dtype.is_float:
                return encode(source, root.dtype)
        return encode(self.value(root, index, lanes, given), root.dtype)

    def pointer(self, load: Load, index: Int) -> Pointer:
        return self._starts[load] + self.k.offset([load.strides[self.axis]], [index])

    def _locate(self, load: Load, position: Sequence[Int]) -> None:
        k = self.k
        offset = k.offset(load.strides, position)
        for lookup in load.lookups:
            if lookup.index in self._fixed:
                index = checked_index(k, self._fixed[lookup.index], lookup.size, lookup.origin, SCALAR)
                offset = offset + index * k.size(lookup.stride)
        if load.buffer:
            self._starts[load] = k.start_of(load) + offset
        else:
            self._offsets[load] = offset + k.size(load.offset)

    def _values(self, root: Expression, index: Int, lanes: Lanes, given: Given) -> dict[Expression, Val]:
        values = {**self._fixed, **given}
        for part in walk(root):
            if part not in values:
                values[part] = self._compute(part, values, index, lanes)
        return values

    def _compute(self, part: Expression, values: Given, index: Int, lanes: Lanes) -> Val:
        if isinstance(part, Literal):
            return self.k.number(part.value, register_type(part.dtype))
        if isinstance(part, Load):
            return decode(self._read(part, values, index, lanes), part.dtype)
        assert isinstance(part, Apply)
        operands = [values[operand] for operand in part.operands]
        if part.function == "cast" and _is_clipped_to_fit(part.operands[0], part.dtype):
            whole = operands[0].is_nan().select(0, operands[0]).to(DType.INT32)
            return whole.to(register_type(part.dtype))
        if part.function == "cast":
            return cast(operands[0], part.dtype)
        if part.function == "bitcast":
            (source,) = part.operands
            raw = self._read(source, values, index, lanes) if isinstance(source, Load) else None
            raw = encode(operands[0], source.dtype) if raw is None else raw
            return decode(raw.bits_as(memory_type(part.dtype)), part.dtype)
        return (ELEMENTWISE.get(part.function) or INSTRUCTIONS[part.function])(*operands)

    def _read(self, load: Load, values: Given, index: Int, lanes: Lanes) -> Val:
        k, stride = self.k, load.strides[self.axis]
        varying = [lookup for lookup in load.lookups if lookup.index not in self._fixed]
        if load.buffer and not varying and stride in (0, 1):
            return self.pointer(load, index).load(lanes if stride == 1 else SCALAR)
        if load.buffer and not varying:
            return load_strided(self.pointer(load, index), k.size(stride), lanes)
        if stride == 0 and len(varying) == 1 and _is_byte_table(load, varying[0]):
            return look_up_bytes(self.pointer(load, index), values[varying[0].index])
        offsets = k.lane_numbers(lanes.width) * k.size(stride)
        for lookup in varying:
            chosen = checked_index(k, values[lookup.index], lookup.size, lookup.origin, lanes)
            offsets += chosen * k.size(lookup.stride)
        if load.buffer:
            return self.pointer(load, index).gather(offsets, lanes)
        return offsets + (self._offsets[load] + k.offset([stride], [index]))


class Output:
    """Takes a kernel's values along one line, applies its epilogue, and stores them."""

    def __init__(
        self, k: Writer, result: Formula, epilogue: Formula, position: Sequence[Int], axis: int
    ) -> None:
        self._k, self._epilogue, self._stride = k, epilogue, result.strides[axis]
        self._line = Line(k, position, axis, epilogue.expression)
        self._start = k.address(result, with_item(position, axis, 0))

    def put(self, index: Int, lanes: Lanes, value: Val) -> None:
        results = (part for part in self._epilogue.parts if isinstance(part, Result))
        given: Given = {result: value.to(register_type(result.dtype)) for result in results}
        self.write(index, lanes, self.compute(index, lanes, given))

    def compute(self, index: Int, lanes: Lanes, given: Given | None = None) -> Val:
        return self._line.stored_form(self._epilogue.expression, index, lanes, given)

    def write(self, index: Int, lanes: Lanes, raw: Val) -> None:
        address = self._start + self._k.offset([self._stride], [index])
        # A result has stride 0 only along an axis of size 1.
        store_strided(address, self._k.size(1 if self._stride == 0 else self._stride), raw, lanes)


def _is_byte_table(load: Load, lookup: Lookup) -> bool:
    is_whole = lookup.index.dtype is DType.UINT8 and lookup.size == 256
    return is_whole and lookup.stride == 1 and load.dtype.itemsize == 1


def _is_clipped_to_fit(x: Expression, dtype: DType) -> bool:
    """Whether a float is NaN or within a small integer type, as a quantised one is."""
    if not (x.dtype.is_float and dtype.is_integer and dtype.bits < 32):
        return False
    low, high = dtype.extremes
    for function in ("min", "max"):
        if not (isinstance(x, Apply) and x.function == function):
            return False
        x, bound = x.operands
        if not (isinstance(bound, Literal) and low <= float(bound.value) <= high):
            return False
    return True


def prefetch_row(
    k: Writer, result: Formula, epilogue: Formula, position: Sequence[Int], start: Int, count: int
) -> None:
    """Some elements along the last axis of a result, and of the tensors that its epilogue reads."""
    for load in dict.fromkeys([result.load, *loads(epilogue.expression)]):
        has_own_row = load.strides[-1] == 1 and any(stride != 0 for stride in load.strides[:-1])
        if load.buffer and has_own_row and not load.lookups:
            row = k.start_of(load) + k.offset(load.strides, position[:-1]) + start
            # From the end: where rows are not aligned, the first line came with the elements before these.
            for element in range(count - 1, -1, -(CACHE_LINE // load.dtype.itemsize))[::-1]:
                (row + element).prefetch()


def checked_index(k: Writer, index: Val, size: Dim, origin: Origin, lanes: Lanes) -> Val:
    """The index counted from the front. One that is out of range ends the kernel with an error."""
    wide, length = index.to(DType.INT64), k.size(size)
    position = (wide < 0).select(wide + length, wide) if index.dtype.kind == "signed" else wide
    outside = ~position.is_index_below(length)
    if lanes.mask is not None:
        outside &= lanes.mask
    with k.if_(outside.any(), rare=True):
        culprit = outside.select(wide, DType.INT64.extremes[0]).fold(Val.at_least)
        k.fail(origin, OUT_OF_RANGE, culprit, length)
    return position
