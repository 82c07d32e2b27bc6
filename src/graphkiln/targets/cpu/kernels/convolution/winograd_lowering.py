"""Decides whether a convolution takes Winograd's method, and transforms its weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from graphkiln.ir import Array, Dim, Shape, dims
from graphkiln.ops import Window
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.kernels.convolution.winograd import Winograd, tile_grid
from graphkiln.targets.cpu.kernels.convolution.winograd_transforms import F32, LARGEST_SAFE, WEIGHT_TRANSFORMS
from graphkiln.targets.cpu.kernels.matmul.floats import float_product
from graphkiln.targets.cpu.kernels.matmul.packing import packed_weights
from graphkiln.targets.cpu.kernels.writer import Target

# Costs are counted in the time of one vector's multiply-add.
_TRANSFORM_COST = 7  # for each point of a tile, and each vector of channels in or out
_FETCH_COST = 13  # for a vector of weights from beyond the caches
_MAX_WIDENED_WEIGHTS = 1 << 20  # transformed weights are float32, so a large narrow layer goes without
_LEAST_CONVERTED_SIDE = 128  # below this, converting each point for another microkernel costs what it saves
_LEAST_GAIN = 0.9  # near a tie, the direct method wins: it is more accurate, and its weights are smaller
_MAX_PIECED_DEPTH = 2048  # more would push a block's points out of the cache


def best_tile_size(
    target: Target, x: Formula, window: Window, weights: Formula, direct: Microkernel
) -> int | None:
    """4 or 2, or None if the direct method should be as quick. Larger tiles mean more weights to fetch."""
    channels, outputs = (nominal(size) for size in weights.shape[-2:])
    lanes, depth = target.machine.lanes(), -(-window.kernel[0] // 3) * channels
    is_square = (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    is_line = (
        window.strides == (1,)
        and window.kernel[0] >= 3
        and channels % lanes == 0
        and depth <= _MAX_PIECED_DEPTH
    )
    if not (target.winograd and (is_square or is_line) and x.dtype is F32):
        return None
    if not _always_reads_input(window, x.shape[1:-1]) or not _is_tame(weights.array()):
        return None
    typical = replace(window, output=tuple(nominal(size) for size in window.output))

    def cost(tiles: Sequence[Dim], points: int, depth: int, transform: int, form: Microkernel) -> float:
        count = nominal(dims.product(tiles))
        products = count * points * depth * -(-outputs // lanes) * form.cost
        weight_vectors = points * depth * outputs / lanes * form.panel_rows / form.elements
        transforms = count * points * transform * (-(-depth // lanes) - (-outputs // lanes))
        return max(products, weight_vectors * _FETCH_COST) + transforms

    inner = direct if _may_convert(depth, outputs) else Microkernel.on(target.machine, F32)
    costs: dict[int | None, float] = {
        None: _LEAST_GAIN * cost(typical.output, math.prod(window.kernel), channels, 0, direct),
        **{
            n: cost(tile_grid(typical, n), (n + 2) ** window.rank, depth, _TRANSFORM_COST, inner)
            for n in (2, 4)
            if weights.dtype is F32 or (n + 2) ** window.rank * depth * outputs <= _MAX_WIDENED_WEIGHTS
        },
    }
    return min(costs, key=costs.__getitem__)


def _may_convert(depth: int, outputs: int) -> bool:
    return min(depth, outputs) >= _LEAST_CONVERTED_SIDE


def _always_reads_input(window: Window, space: Shape) -> bool:
    """Whether no output is made of padding alone, which the test for wild tiles relies on."""
    axes = zip(window.kernel, window.dilations, window.before, window.overhang(space), strict=True)
    return all(dims.known_le(pad, (taps - 1) * dilation) for taps, dilation, *pads in axes for pad in pads)


def _is_tame(weights: Array | None) -> bool:
    """A tap of zeros is a mask, as in PixelCNN. An output must not feel what lies under it, however large."""
    if weights is None:
        return False
    largest = np.abs(weights).max((-2, -1), initial=0).astype(np.float32)
    return bool(((largest > 0) & (largest <= LARGEST_SAFE)).all())


def winograd(s: Scheduler, x: Formula, window: Window, weights: Array, size: int) -> Formula:
    """`x` and the result are channels-last, and `weights` is `[*kernel, channels, outputs]`."""
    channels, outputs = weights.shape[-2:]
    microkernel = Microkernel.on(s.target.machine, F32, outputs)
    direct = packed_weights(weights, partial(_by_tap, microkernel), (_by_tap, microkernel), microkernel.width)
    point = 1 if window.rank == 1 else size + 3  # the one that sums the taps speaks for all
    (every_tap,) = _points(weights, size, slice(point, point + 1))
    if _may_convert(*every_tap.shape):
        tiles = dims.product([x.shape[0], *tile_grid(window, size)])
        product = float_product(s, F32, Formula.constant(every_tap), tiles, outputs)
        microkernel = microkernel if product.factors else product.microkernel
    by_point = partial(_by_point, microkernel, size)
    panels = packed_weights(weights, by_point, (_by_point, microkernel, size), microkernel.width)
    operands = x, panels, direct, Formula.constant(np.zeros(channels, np.float32))
    result = s.allocate(F32, (x.shape[0], *window.output, outputs))
    s.launch(Winograd(size, window, replace(microkernel, panel_dtype=panels.dtype)), operands, result)
    return result


def _by_tap(microkernel: Microkernel, weights: Array) -> Array:
    return microkernel.packed(weights.reshape(-1, weights.shape[-1]))


def _by_point(microkernel: Microkernel, size: int, weights: Array) -> Array:
    return np.swapaxes(microkernel.packed(_points(weights, size, slice(None))), 0, 1)


def _points(weights: Array, size: int, wanted: slice) -> Array:
    """The transformed weights, as `[points, depth, outputs]`."""
    *kernel, channels, outputs = weights.shape
    if len(kernel) == 1:
        whole_pieces = np.pad(weights, [(0, -len(weights) % 3), (0, 0), (0, 0)])
        weights = whole_pieces.reshape(-1, 3, channels, outputs).swapaxes(0, 1)
    transform = reduce(np.kron, [WEIGHT_TRANSFORMS[size]] * len(kernel)).astype(np.float32)[wanted]
    taps = weights.astype(np.float32, copy=False).reshape(3 ** len(kernel), -1)
    return np.einsum("pt,tw->pw", transform, taps).reshape(len(transform), -1, outputs)
