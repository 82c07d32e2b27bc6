"""The vocabulary that importers, decompositions and rewrites build graphs with.

Its methods follow NumPy's conventions, and make operands meet the IR's strict type rules. What they cannot
prove about sizes they check at run time.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, DType, Operand, ReadSizes, Shape, Sizes, Symbol, Value, dims
from graphkiln.ir.builder import GraphBuilder
from graphkiln.ir.dims import MAX_SIZE, Expr
from graphkiln.ir.folding import symbolic_elements
from graphkiln.ir.op import as_tuple
from graphkiln.ops.assembly import Concat, Pad
from graphkiln.ops.elementwise import Cast, Elementwise, Iota
from graphkiln.ops.indexing import OUT_OF_RANGE, Gather, Scatter, indexed_shape
from graphkiln.ops.matmul import MatMul
from graphkiln.ops.reductions import Combiner, Reduce
from graphkiln.ops.shape_rules import common_dtype, normal_axes, normal_axis, with_item
from graphkiln.ops.views import Broadcast, Reshape, Slice, Transpose

MAX_READ_SIZES = 4096  # from one tensor, during a run

_NO_BROADCAST = "sizes {} and {} do not broadcast"


class Builder(GraphBuilder):
    # Sizes

    def sizes_in(self, x: Value) -> list[Dim]:
        """The elements of an integer tensor as dimensions. Those known only to a run become symbols."""
        if not (x.dtype.is_integer or x.dtype is DType.BOOL):
            raise ModelError(f"expected integers, not {x.type}")
        if x.data is not None:
            return [int(element) for element in x.data.ravel().tolist()]
        if (known := symbolic_elements(x)) is not None:
            return known.ravel().tolist()
        if (count := self.assume(x.tensor.size)) > MAX_READ_SIZES:
            raise ModelError(f"it would take {count} sizes from a tensor, over the limit of {MAX_READ_SIZES}")
        flat = self.cast(self._with_size(self.flatten(x), 0, count), DType.INT64)
        if isinstance(flat.producer.op, Concat):
            return [size for part in flat.producer.inputs for size in self.sizes_in(part)]
        key = ReadSizes, flat
        if known_sizes := self.recall(key):
            return self.sizes_in(known_sizes[0])
        low, high = (0, 1) if x.dtype is DType.BOOL else (-MAX_SIZE, MAX_SIZE)
        symbols = tuple(Symbol(f"{x.name or 'size'}[{i}]", low, high, late=True) for i in range(count))
        self.emit_all(ReadSizes(symbols), flat)
        self.scopes[-1].known[key] = (self.constant(symbols, DType.INT64),)
        return list(symbols)

    def integers_in(self, x: Value) -> list[int]:
        """The elements of a tensor that the code's form depends on, such as axes. May need a variant."""
        return [self.assume(size) for size in self.sizes_in(x)]

    def as_size(self, dim: Dim, what: str = "a size") -> Dim:
        """`dim`, checked not to be negative."""
        self.require(0, "<=", dim, what + " would be {}, which is negative", dim)
        return dims.maximum(dim, 0) if dims.is_late(dim) else dim

    def same_size(self, a: Dim, b: Dim, what: str = "sizes") -> Dim:
        """The simpler of two dimensions that must be equal."""
        self.require(a, "==", b, what + " differ: {} and {}", a, b)
        return min(a, b, key=_simplicity)

    def with_shape(self, x: Value, shape: Sequence[Dim], what: str = "sizes") -> Value:
        """`x`, checked to have `shape`, and typed so."""
        if x.rank != len(shape):
            raise ModelError(f"{what} differ: {list(x.shape)} and {list(shape)}")
        for have, want in zip(x.shape, shape, strict=True):
            self.same_size(have, want, what)
        return self._retyped(x, shape)

    def broadcast_shape(self, *shapes: Sequence[Dim]) -> Shape:
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
        return tuple(reduce(self._broadcast_size, column) for column in columns)

    def _broadcast_size(self, a: Dim, b: Dim) -> Dim:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        a, b = sorted((a, b), key=_simplicity)
        fits = dims.maximum(dims.equal(a, b), dims.maximum(dims.equal(a, 1), dims.equal(b, 1)))
        self.require(1, "<=", fits, _NO_BROADCAST, a, b)
        if not self._differ_by_broadcast(a, b) or isinstance(a, int):
            return a
        if dims.depends_on_data(a) or dims.depends_on_data(b):
            return dims.maximum(a, b) * dims.minimum(dims.minimum(a, b), 1)
        return b if self.assume(dims.equal(a, 1), int(_is_usually_one(a))) else a

    def _differ_by_broadcast(self, a: Dim, b: Dim) -> bool:
        """False if the code may rely on `a == b`, which is the usual case. A guard then holds it."""
        if dims.depends_on_data(a) or dims.depends_on_data(b) or dims.equal(a, b) == 0:
            return True
        gap = self.example_of(self.constant(a - b))
        usually_differ = _is_usually_one(a) != _is_usually_one(b)
        if gap or (gap is None and usually_differ):
            return True
        self.require(a, "==", b, "this code is for equal sizes, not {} and {}", a, b, guard=True)
        return False

    def _with_size(self, x: Value, axis: int, size: Dim) -> Value:
        return self._retyped(x, with_item(x.shape, axis, size))

    def _retyped(self, x: Value, shape: Sequence[Dim]) -> Value:
        """The same tensor, with its sizes under other names."""
        return self.strided(x, (0,) * x.rank, (1,) * x.rank, shape)

    def _fit(self, x: Value, shape: Sequence[Dim]) -> Value:
        """`x` with the rank of `shape`, which it broadcasts to, and each size either the same or 1."""
        x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        for axis, (have, want) in enumerate(zip(x.shape, shape, strict=True)):
            if have in (1, want):
                continue
            if self._differ_by_broadcast(*sorted((have, want), key=_simplicity)):
                x = self.emit(Broadcast(with_item(x.shape, axis, want)), x)
            else:
                x = self._with_size(x, axis, want)
        return x

    def _aligned(self, values: Sequence[Value]) -> list[Value]:
        shape = self.broadcast_shape(*(value.shape for value in values))
        return [self._fit(value, shape) for value in values]

    # Sources

    def full(self, shape: Sequence[Dim], fill: Operand, dtype: DType) -> Value:
        return self.broadcast(self.reshape(self.operand(fill, dtype), ()), shape)

    def iota(self, size: Dim) -> Value:
        return self.emit(Iota(size))

    def positions(self, shape: Sequence[Dim], axis: int) -> Value:
        """Each element's index along `axis`, in a form that broadcasts against `shape`."""
        axis = normal_axis(axis, len(shape))
        return self.reshape(self.iota(shape[axis]), with_item((1,) * len(shape), axis, shape[axis]))

    def operand(self, x: Operand, dtype: DType) -> Value:
        """A value as it is, and a number, a dimension or an array as a tensor of `dtype`."""
        if isinstance(x, Expr):
            return self.cast(self.constant(x), dtype)
        return x if isinstance(x, Value) else self.constant(x, dtype)

    # Elementwise

    def apply(self, function: str, *operands: Operand) -> Value:
        """One of `FUNCTIONS`. Numbers and dimensions take the type of the tensor beside them."""
        typed = operands[1:] if function == "select" else operands
        dtype = next(operand.dtype for operand in typed if isinstance(operand, Value))
        values = [self.operand(operand, dtype) for operand in operands]
        if function == "not" and dtype is DType.BOOL and isinstance(values[0].producer.op, Sizes):
            return self.apply("eq", values[0], False)  # as a dimension, a truth is 0 or 1
        return self.emit(Elementwise(function), *self._aligned(values))

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.apply("select", condition, a, b)

    def clip(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.apply("min", self.apply("max", x, low), high)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.emit(Cast(dtype), x)

    def widen(self, x: Value) -> Value:
        """Narrow floats as float32, for a computation that should round only at its end."""
        return self.cast(x, x.dtype.wide)

    # Views

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        shape = tuple(shape)
        if shape == x.shape:
            return x
        have, want = x.tensor.size, dims.product(shape)
        self.require(have, "==", want, "cannot reshape {} elements to a shape of {}", have, want)
        return self.emit(Reshape(shape), x)

    def flatten(self, x: Value) -> Value:
        return self.reshape(x, (x.tensor.size,))

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        shape = list(x.shape)
        for axis in normal_axes(axes, x.rank + len(axes)):
            shape.insert(axis, 1)
        return self.reshape(x, shape)

    def squeeze(self, x: Value, axes: Iterable[int]) -> Value:
        axes = normal_axes(axes, x.rank)
        for axis in axes:
            self.require(x.shape[axis], "==", 1, "cannot drop axis {} of size {}", axis, x.shape[axis])
            x = self._with_size(x, axis, 1)
        return self.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in axes])

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(normal_axis(axis, x.rank) for axis in order)
        return x if order == tuple(range(x.rank)) else self.emit(Transpose(order), x)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        order.insert(normal_axis(destination, x.rank), order.pop(normal_axis(source, x.rank)))
        return self.transpose(x, order)

    def broadcast(self, x: Value, shape: Sequence[Dim]) -> Value:
        """To exactly `shape`. For broadcasting both ways, pass `broadcast_shape(x.shape, shape)`."""
        shape = tuple(shape)
        if x.rank > len(shape):
            raise ModelError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
        for have, want in zip(reversed(x.shape), reversed(shape), strict=False):
            if have not in (1, want):
                fits = dims.maximum(dims.equal(have, want), dims.equal(have, 1))
                self.require(1, "<=", fits, "cannot broadcast a size of {} to {}", have, want)
        x = self._fit(x, shape)
        return x if x.shape == shape else self.emit(Broadcast(shape), x)

    def strided(self, x: Value, starts: Iterable[Dim], steps: Iterable[Dim], shape: Iterable[Dim]) -> Value:
        """A raw `Slice`. The caller answers for its staying inside `x`."""
        op = Slice(tuple(starts), tuple(steps), tuple(shape))
        is_whole = op.shape == x.shape and set(op.starts) <= {0} and set(op.steps) <= {1}
        return x if is_whole else self.emit(op, x)

    def narrow(self, x: Value, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Value:
        """`size` elements along one axis. The caller answers for their being inside `x`."""
        axis = normal_axis(axis, x.rank)
        starts, steps = with_item((0,) * x.rank, axis, start), with_item((1,) * x.rank, axis, step)
        return self.strided(x, starts, steps, with_item(x.shape, axis, size))

    def slice(self, x: Value, axis: int, start: Dim | None, stop: Dim | None, step: Dim = 1) -> Value:
        """`start:stop:step` along one axis. Negative ends count from the back, and all are clamped."""
        length = x.shape[normal_axis(axis, x.rank)]
        self.require(dims.equal(step, 0), "==", 0, "a slice's step cannot be 0")
        backward = dims.less(step, 0)

        def position(index: Dim | None, default: Dim, lowest: Dim) -> Dim:
            if index is None:
                return default
            return dims.clamp(index + length * dims.less(index, 0), lowest, length - backward)

        first = position(start, backward * (length - 1), 0)
        end = position(stop, dims.select(backward, -1, length), -backward)
        sign = 1 - 2 * backward
        step = dims.clamp(step, -MAX_SIZE, MAX_SIZE)
        size = dims.maximum(dims.ceil_div((end - first) * sign, step * sign), 0)
        return self.narrow(x, axis, first, size, step)

    def subscript(self, x: Value, key: Any) -> Value:
        """NumPy's basic indexing: slices, integers or dimensions, `None` and `...`."""
        items = list(as_tuple(key))
        if ... in items:
            at = items.index(...)
            items[at : at + 1] = [slice(None)] * (x.rank - sum(item not in (None, ...) for item in items))
        axis = 0
        for item in items:
            if item is None:
                x = self.unsqueeze(x, [axis])
            elif not isinstance(item, slice):
                length = x.shape[normal_axis(axis, x.rank)]
                self.require(dims.maximum(item + 1, -item), "<=", length, OUT_OF_RANGE, item, length)
                x = self.squeeze(self.narrow(x, axis, item + length * dims.less(item, 0), 1), [axis])
                continue
            elif item != slice(None):
                x = self.slice(x, axis, item.start, item.stop, 1 if item.step is None else item.step)
            axis += 1
        return x

    # Assembly and indexing

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len({part.rank for part in parts}) != 1:
            raise ModelError(f"ranks differ: {', '.join(str(part.rank) for part in parts)}")
        axis = normal_axis(axis, parts[0].rank)
        common_dtype(*(part.tensor for part in parts))
        columns = zip(*(with_item(part.shape, axis, 0) for part in parts), strict=True)
        shape = [min(column, key=_simplicity) for column in columns]
        what = f"sizes outside axis {axis}"
        parts = [self.with_shape(part, with_item(shape, axis, part.shape[axis]), what) for part in parts]
        parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        return parts[0] if len(parts) == 1 else self.emit(Concat(axis), *parts)

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        return self.concat([self.unsqueeze(part, [axis]) for part in parts], axis)

    def pad(self, x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Operand = 0) -> Value:
        """A negative amount crops."""
        shape = [self.as_size(sum(parts)) for parts in zip(before, x.shape, after, strict=True)]
        if any(map(dims.is_late, (*before, *after))):
            return self._placed(x, before, shape, fill)
        grow = [tuple(dims.maximum(amount, 0) for amount in side) for side in (before, after)]
        if any(amount != 0 for side in grow for amount in side):
            x = self.emit(Pad(*grow), x, self.reshape(self.operand(fill, x.dtype), ()))
        return self.strided(x, [dims.maximum(-amount, 0) for amount in before], (1,) * x.rank, shape)

    def _placed(self, x: Value, corner: Sequence[Dim], shape: Sequence[Dim], fill: Operand) -> Value:
        """Pads straight to `shape`, which keeps each size one factor, and so keeps strides short."""
        before, after = [], []
        for axis, (start, size) in enumerate(zip(corner, shape, strict=True)):
            skipped, ahead = dims.maximum(-start, 0), dims.clamp(start, 0, size)
            kept = dims.clamp(x.shape[axis] - skipped, 0, size - ahead)
            x = self.narrow(x, axis, skipped, kept)
            before.append(ahead)
            after.append(size - ahead - kept)
        return self.emit(Pad(tuple(before), tuple(after)), x, self.reshape(self.operand(fill, x.dtype), ()))

    def gather(self, x: Value, axis: int, *indices: Value) -> Value:
        return self.emit(Gather(normal_axis(axis, x.rank)), x, *self._aligned(indices))

    def take_along(self, x: Value, axis: int, index: Value) -> Value:
        """NumPy's `take_along_axis`, without broadcasting."""
        axis = normal_axis(axis, x.rank)
        indices = [index if at == axis else self.positions(index.shape, at) for at in range(index.rank)]
        return self.gather(x, 0, *indices)

    def scatter(
        self, x: Value, axis: int, indices: Sequence[Value], updates: Value, combine: Combiner | None = None
    ) -> Value:
        axis, indices = normal_axis(axis, x.rank), self._aligned(indices)
        shape = indexed_shape(x.tensor, axis, [index.tensor for index in indices])
        updates = self.with_shape(updates, shape, "the sizes of the updates and the indices")
        return self.emit(Scatter(axis, combine), x, updates, *indices)

    # Reductions

    def reduce(self, combine: Combiner, x: Value, axes: Iterable[int]) -> Value:
        """The reduced axes stay, with size 1."""
        axes = tuple(axis for axis in normal_axes(axes, x.rank) if x.shape[axis] != 1)
        return self.emit(Reduce(combine, axes), x) if axes else x

    def mean(self, x: Value, axes: Iterable[int]) -> Value:
        axes = normal_axes(axes, x.rank)
        total = self.reduce("add", self.widen(x), axes)
        return self.cast(total / dims.product(x.shape[axis] for axis in axes), x.dtype)

    def matmul(self, a: Value, b: Value, dtype: DType | None = None) -> Value:
        """NumPy's `matmul`. Given a result type, the operands may have any types."""
        dtype = dtype or common_dtype(a.tensor, b.tensor)
        if 0 in (a.rank, b.rank):
            raise ModelError("cannot take a matrix product with a scalar")
        if a.rank == 1:
            return self.squeeze(self.matmul(a[None], b, dtype), [-2 if b.rank > 1 else -1])
        if b.rank == 1:
            return self.squeeze(self.matmul(a, b[:, None], dtype), [-1])
        depth = self.same_size(a.shape[-1], b.shape[-2], "the inner sizes")
        batch = self.broadcast_shape(a.shape[:-2], b.shape[:-2])
        a = self._fit(self._with_size(a, a.rank - 1, depth), (*batch, a.shape[-2], depth))
        b = self._fit(self._with_size(b, b.rank - 2, depth), (*batch, depth, b.shape[-1]))
        return self.emit(MatMul(dtype), a, b)


def _is_usually_one(dim: Dim) -> bool:
    """As the size of `x[:1]` is."""
    return dims.bounds(dim)[1] == 1


def _simplicity(dim: Dim) -> tuple[Any, ...]:
    """Constants first, then sizes that the inputs fix, and among those the plainest."""
    return dims.is_late(dim), dims.sort_key(dim)
