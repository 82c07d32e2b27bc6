"""Transposed convolution, as ordinary convolutions whose results are interleaved.

Along one axis the output falls into *cells* of `stride` places, and a place's *phase* is its position in its
cell. Each phase takes its own taps. For a kernel of 3 and a stride of 2:

    y[2 * c]     = x[c] * w[0] + x[c - 1] * w[2]
    y[2 * c + 1] = x[c] * w[1]

Phases that read the same inputs share a convolution, as its channels. If the kernel is a multiple of the
stride, all do. The others are not evened out with zero weights, which would carry a NaN past its kernel.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from graphkiln.errors import ModelError
from graphkiln.ir import Shape, TensorType, Value, dims
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.shape_rules import common_dtype
from graphkiln.ops.windows import Conv, Window

MAX_SPREAD = 1 << 20  # places that the strides and the dilated kernel cover; the decomposition lists them
_FEW_OUTPUTS = 8  # a convolution with fewer leaves over half of the widest vector idle
_MAX_SUMMED_TAPS = 256  # `_sum_products` writes a term for each


class _Phases(NamedTuple):
    """The phases of one axis that read the same inputs."""

    lags: tuple[int, ...]  # how far before the cell each of those inputs lies, the furthest first
    places: list[int]  # in the cell
    taps: list[list[int]]  # of the kernel, for each place and lag


def _phase_sets(size: int, stride: int, dilation: int) -> list[_Phases]:
    taps_at: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(size)):
        taps_at[tap * dilation % stride].append(tap)
    places = defaultdict(list)
    for place, taps in enumerate(taps_at):
        places[tuple(tap * dilation // stride for tap in taps)].append(place)
    return [_Phases(lags, own, [taps_at[place] for place in own]) for lags, own in places.items()]


class _Part(NamedTuple):
    """One set of phases from each axis."""

    sets: tuple[_Phases, ...]
    weights: Value  # of a `Conv` whose outputs are `[groups, *phases, outputs per group]`


@dataclass(frozen=True)
class ConvTranspose(Composite):
    """Tap `k` of input `i` adds to output `i * stride + k * dilation - before`.

    Weights are `[channels, outputs / groups, *kernel]`.
    """

    window: Window
    groups: int

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        self.window.check(x)
        if weights.shape[2:] != self.window.kernel or x.shape[1] != weights.shape[0]:
            raise ModelError(f"weights {weights} do not suit {x}")
        fields = zip(self.window.kernel, self.window.dilations, self.window.strides, strict=True)
        spread = math.prod(max((size - 1) * dilation + 1, stride) for size, dilation, stride in fields)
        if spread > MAX_SPREAD:
            raise ModelError(
                f"its strides and dilated kernel cover more than the limit of {MAX_SPREAD} places"
            )
        shape = (x.shape[0], weights.shape[1] * self.groups, *self.window.output)
        return TensorType(common_dtype(x, weights), shape)

    def decompose(self, g: Builder, x: Value, weights: Value) -> Value:
        window, batch, depth = self.window, x.shape[0], weights.shape[1]
        axes = list(map(_phase_sets, window.kernel, window.strides, window.dilations))
        skipped = [before % stride for before, stride in zip(window.before, window.strides, strict=True)]
        fields = zip(skipped, window.output, window.strides, strict=True)
        cells = tuple(dims.ceil_div(skip + size, stride) for skip, size, stride in fields)

        grid = list(itertools.product(*axes))
        parts = [_Part(sets, self._weights(g, weights, sets)) for sets in grid if _has_taps(sets)]
        if self._is_narrow(parts):
            results = iter(self._sum_products(g, x, parts, cells))
        else:
            results = (self._convolve(g, x, part, cells) for part in parts)

        def woven(sets: tuple[_Phases, ...]) -> Value:
            """`[batch, cells, phases, cells, phases..., groups, outputs]`, as convolutions keep channels."""
            shape = (batch, self.groups, *(len(phases.places) for phases in sets), depth, *cells)
            y = g.reshape(next(results), shape) if _has_taps(sets) else g.full(shape, 0, x.dtype)
            pairs = ((3 + window.rank + axis, 2 + axis) for axis in range(window.rank))
            return g.transpose(y, (0, *itertools.chain.from_iterable(pairs), 1, 2 + window.rank))

        y = _joined(g, [woven(sets) for sets in grid], axes)
        space = (count * stride for count, stride in zip(cells, window.strides, strict=True))
        y = g.move_axis(g.reshape(y, (batch, *space, depth * self.groups)), -1, 1)
        return g.strided(y, (0, 0, *skipped), (1,) * y.rank, (*y.shape[:2], *window.output))

    def _weights(self, g: Builder, weights: Value, sets: Sequence[_Phases]) -> Value:
        rank, (channels, depth) = len(sets), weights.shape[:2]
        for axis, phases in enumerate(sets):
            weights = g.gather(weights, 2 + 2 * axis, g.constant(phases.taps))
        weights = g.reshape(weights, (self.groups, channels // self.groups, depth, *weights.shape[2:]))
        weights = g.transpose(weights, (0, *range(3, 3 + 2 * rank, 2), 2, 1, *range(4, 3 + 2 * rank, 2)))
        return g.reshape(weights, (dims.product(weights.shape[: 2 + rank]), *weights.shape[2 + rank :]))

    def _window(self, lags: Sequence[Sequence[int]], output: Shape) -> Window:
        """For each cell of the output, it meets the inputs that lie `lags` before it."""
        steps = tuple(own[0] - own[1] if own[1:] else 1 for own in lags)
        fields = zip(lags, self.window.before, self.window.strides, strict=True)
        reach = tuple(own[0] - before // stride for own, before, stride in fields)
        return Window(tuple(map(len, lags)), (1,) * len(lags), steps, reach, output)

    def _convolve(self, g: Builder, x: Value, part: _Part, cells: Shape) -> Value:
        window, x = self._window([phases.lags for phases in part.sets], cells).cropped(g, x)
        return g.emit(Conv(window, self.groups, x.dtype), x, part.weights)

    def _is_narrow(self, parts: Sequence[_Part]) -> bool:
        """Whether separate convolutions would waste their vectors, as in a last layer that gives colours."""
        is_thin = all(dims.known_le(part.weights.shape[0], _FEW_OUTPUTS - 1) for part in parts)
        is_small = math.prod(self.window.kernel) <= _MAX_SUMMED_TAPS
        return len(parts) > 1 and self.groups == 1 and is_thin and is_small

    def _sum_products(self, g: Builder, x: Value, parts: Sequence[_Part], cells: Shape) -> list[Value]:
        """What `_convolve` gives for each part, from one wide product of every input with every tap."""
        ones = (1,) * len(cells)
        furthest = [max(part.sets[axis].lags[0] for part in parts) for axis in range(len(cells))]
        by_tap = [g.transpose(part.weights, (*range(2, x.rank), 0, 1)) for part in parts]
        rows = [g.reshape(w, (dims.product(w.shape[:-1]), w.shape[-1], *ones)) for w in by_tap]
        extended = tuple(count + lag for count, lag in zip(cells, furthest, strict=True))
        window, x = self._window([[lag] for lag in furthest], extended).cropped(g, x)
        products = g.emit(Conv(window, 1, x.dtype.wide), x, g.concat(rows, 0))
        results, channel = [], 0
        for sets, weights in parts:
            width, terms = g.assume(weights.shape[0]), []
            for lags in itertools.product(*(phases.lags for phases in sets)):
                starts = (0, channel, *(most - lag for most, lag in zip(furthest, lags, strict=True)))
                terms.append(g.strided(products, starts, (1, 1, *ones), (x.shape[0], width, *cells)))
                channel += width
            results.append(g.cast(reduce(Value.__add__, terms), x.dtype))
        return results


def _has_taps(sets: Sequence[_Phases]) -> bool:
    return all(phases.lags for phases in sets)


def _joined(g: Builder, pieces: list[Value], axes: Sequence[Sequence[_Phases]]) -> Value:
    """One tensor with every phase in its place, from a piece for each choice of one set from each axis."""
    for axis, sets in reversed(list(enumerate(axes))):
        starts = range(0, len(pieces), len(sets))
        pieces = [g.concat(pieces[start : start + len(sets)], 2 + 2 * axis) for start in starts]
    (y,) = pieces
    for axis, sets in enumerate(axes):
        places = [place for phases in sets for place in phases.places]
        if places != sorted(places):  # only a dilation mixes the sets
            y = g.gather(y, 2 + 2 * axis, g.constant(sorted(range(len(places)), key=places.__getitem__)))
    return y
