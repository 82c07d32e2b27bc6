"""MaxUnpool and Col2Im, which put the contents of windows back into an image."""

from __future__ import annotations

from dataclasses import replace

from graphkiln.frontends.onnx.operators.geometry import Geometry, takes_geometry
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Value, dims
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import is_given, require_rank, spatial_shape
from graphkiln.ops.overlap_add import OverlapAdd


@importer("MaxUnpool")
@takes_geometry
def max_unpool(
    g: Builder, x: Value, indices: Value, output_shape: Value | None = None, *, geometry: Geometry
) -> Value:
    shape = (*x.shape[:2], *geometry.completed(len(spatial_shape(x))).spreading(g, x.shape[2:]).output)
    if is_given(output_shape):
        wanted = g.sizes_in(g.with_shape(output_shape, [x.rank], "the length of output_shape and the rank"))
        shape = tuple(g.as_size(size) for size in wanted)
    indices = g.flatten(g.with_shape(indices, x.shape, "the sizes of the indices and the input"))
    return g.reshape(g.scatter(g.full([dims.product(shape)], 0, x.dtype), 0, [indices], g.flatten(x)), shape)


@importer("Col2Im")
@takes_geometry
def columns_to_image(
    g: Builder, columns: Value, image_shape: Value, block_shape: Value, *, geometry: Geometry
) -> Value:
    batch, rows, _ = require_rank(columns, 3)
    space = tuple(g.as_size(size) for size in g.sizes_in(image_shape))
    geometry = replace(geometry, kernel_shape=g.integers_in(block_shape)).completed(len(space))
    window = geometry.sliding(g, space)
    channels = rows // dims.product(window.kernel)
    taps = g.reshape(columns, (batch * channels, *window.kernel, *window.output))
    return g.reshape(g.emit(OverlapAdd(window, space), taps), (batch, channels, *space))
