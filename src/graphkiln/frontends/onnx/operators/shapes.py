"""Operators that give the same elements another shape or order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.sizes import axis_values, one_size, scalar, settled, usually
from graphkiln.ir import Dim, Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import distinct_axes, require_positive, require_rank
from graphkiln.ops.shape_rules import normal_axis, with_item

_UNDECIDED = "a size of -1 cannot be worked out beside a size of 0"


@importer("Identity", "MemcpyFromHost", "MemcpyToHost")  # ONNX Runtime saves these in models for a GPU
def identity(g: Builder, x: Value) -> Value:
    return x


@importer("Reshape")
def reshape_1(g: Builder, x: Value, *, shape: list[int]) -> Value:
    return _reshape(g, x, shape, copy_zeros=True)


@importer("Reshape", since=5)
def reshape(g: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return _reshape(g, x, axis_values(g, shape), copy_zeros=not allowzero)


def _reshape(g: Builder, x: Value, requested: Sequence[Dim], *, copy_zeros: bool) -> Value:
    sizes = _with_zeros_copied(g, requested, x.shape) if copy_zeros else list(requested)
    return g.reshape(x, _with_minus_one_inferred(g, sizes, x.shape))


def _with_zeros_copied(g: Builder, requested: Sequence[Dim], shape: Sequence[Dim]) -> list[Dim]:
    """A size of 0 stands for the input's size along the same axis."""
    if 0 in requested[len(shape) :]:
        raise ModelError(f"a size of 0 copies the input's, but the input has only {len(shape)} axes")
    sizes = list(requested)
    for axis, (size, old) in enumerate(zip(requested, shape, strict=False)):
        if size == 0:
            sizes[axis] = old
        elif not _copies_nothing(g, size, old):
            sizes[axis] = dims.select(dims.equal(size, 0), old, size)
    return sizes


def _with_minus_one_inferred(g: Builder, sizes: list[Dim], shape: Sequence[Dim]) -> list[Dim]:
    """A size of -1 stands for whatever keeps the number of elements. Only a run may show which one is -1."""
    unsure = [axis for axis, size in enumerate(sizes) if size not in shape and not usually(g, 0, size)]
    if not unsure:
        return sizes
    for axis in unsure:
        g.require(-1, "<=", sizes[axis], "a shape cannot have a size of {}", sizes[axis])
    g.require(sum(dims.less(sizes[axis], 0) for axis in unsure), "<=", 1, "only one size may be -1")
    rest = [dims.maximum(size, -size) if axis in unsure else size for axis, size in enumerate(sizes)]
    inferred = _quotient(shape, rest)
    g.require(0, "<=", inferred, _UNDECIDED)

    def resolved(size: Dim) -> Dim:
        return inferred if size == -1 else settled(g, dims.select(dims.less(size, 0), inferred, size))

    return [resolved(size) if axis in unsure else size for axis, size in enumerate(sizes)]


def _copies_nothing(g: Builder, size: Dim, old: Dim) -> bool:
    """Whether a computed size is never a 0 that stands for another size. Models seldom mean it to be."""
    is_literal = dims.known_le(size, -1) or dims.exact_quotient(old, size) is not None
    if is_literal or (dims.depends_on_data(size) and not dims.known_le(0, size)):
        return is_literal
    return usually(g, dims.minimum(old, 1), size, for_any_data=True)


def _quotient(have: Sequence[Dim], want: Sequence[Dim]) -> Dim:
    """The size that -1 stands for. Equal sizes cancel first, so an empty batch keeps the other axes."""
    above, below = Counter(have), Counter(want)
    divisor = dims.product((below - above).elements())
    if divisor == 0:
        raise ModelError(_UNDECIDED)
    return dims.product((above - below).elements()) // divisor


@importer("Flatten")
def flatten(g: Builder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else normal_axis(axis, x.rank)
    return g.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@importer("Squeeze")
def squeeze_1(g: Builder, x: Value, *, axes: list[int] | None = None) -> Value:
    if not axes:
        g.has_guessed_a_rank |= not all(isinstance(dims.equal(size, 1), int) for size in x.shape)
        ones = [g.assume(dims.equal(size, 1), int(dims.known_le(size, 1))) for size in x.shape]
        axes = [axis for axis, is_one in enumerate(ones) if is_one]
    return g.squeeze(x, axes)


@importer("Squeeze", since=13)
def squeeze(g: Builder, x: Value, axes: Value | None = None) -> Value:
    return squeeze_1(g, x, axes=None if axes is None else g.integers_in(axes))


@importer("Unsqueeze")
def unsqueeze_1(g: Builder, x: Value, *, axes: list[int]) -> Value:
    return g.unsqueeze(x, distinct_axes(axes, x.rank + len(axes)))


@importer("Unsqueeze", since=13)
def unsqueeze(g: Builder, x: Value, axes: Value) -> Value:
    return unsqueeze_1(g, x, axes=g.integers_in(axes))


@importer("Transpose")
def transpose(g: Builder, x: Value, *, perm: list[int] | None = None) -> Value:
    return g.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@importer("Expand")
def expand(g: Builder, x: Value, shape: Value) -> Value:
    return g.broadcast(x, g.broadcast_shape(x.shape, [g.as_size(size) for size in axis_values(g, shape)]))


@importer("Tile")
def tile_1(g: Builder, x: Value, tiles: Value, axis: Value) -> Value:
    (along,) = g.integers_in(scalar(g, axis))
    return _tile(g, x, with_item((1,) * x.rank, normal_axis(along, x.rank), one_size(g, tiles)))


@importer("Tile", since=6)
def tile(g: Builder, x: Value, repeats: Value) -> Value:
    return _tile(g, x, axis_values(g, repeats))


def _tile(g: Builder, x: Value, repeats: Sequence[Dim]) -> Value:
    if len(repeats) != x.rank:
        raise ModelError(f"it has {len(repeats)} repeats for {x.rank} axes")
    single: list[Dim] = []
    repeated: list[Dim] = []
    result = []
    for count, size in zip(repeats, x.shape, strict=True):
        count = g.as_size(count, "a repeat")
        single += [size] if count == 1 else [1, size]
        repeated += [size] if count == 1 else [count, size]
        result.append(count * size)
    return g.reshape(g.broadcast(g.reshape(x, single), repeated), result)


@importer("DepthToSpace")
def depth_to_space(g: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = _image_shape(x, blocksize)
    g.require(
        channels % blocksize**2, "==", 0, "{} channels do not fill blocks of {}", channels, blocksize**2
    )
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        x = g.transpose(g.reshape(x, (batch, *block, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = g.transpose(g.reshape(x, (batch, depth, *block, height, width)), (0, 1, 4, 2, 5, 3))
    return g.reshape(x, (batch, depth, height * blocksize, width * blocksize))


@importer("SpaceToDepth")
def space_to_depth(g: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = _image_shape(x, blocksize)
    for side in height, width:
        g.require(side % blocksize, "==", 0, "a side of {} does not divide by blocksize {}", side, blocksize)
    rows, columns = height // blocksize, width // blocksize
    x = g.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    x = g.transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return g.reshape(x, (batch, channels * blocksize**2, rows, columns))


def _image_shape(x: Value, blocksize: int) -> Sequence[Dim]:
    require_positive(blocksize=blocksize)
    return require_rank(x, 4)
