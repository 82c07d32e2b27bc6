"""Experimental operators that left the standard in opset 10. ONNX Runtime still runs them."""

from __future__ import annotations

from collections.abc import Sequence

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.activations import activation, softplus
from graphkiln.frontends.onnx.operators.convolution import add_bias
from graphkiln.frontends.onnx.operators.geometry import per_axis
from graphkiln.frontends.onnx.operators.normalisation import mean_variance_normalization
from graphkiln.frontends.onnx.registry import importer
from graphkiln.ir import Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import require_rank, scaled


@activation("ParametricSoftplus")
def parametric_softplus(g: Builder, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return softplus(g, x * beta) * alpha


@importer("Scale", "ImageScaler")
def scale_image(g: Builder, x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    return add_bias(g, scaled(g, x, scale), g.constant(bias, x.dtype))


@importer("Crop")
def crop(g: Builder, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`scale` is the size of the result, in place of the right and bottom borders."""
    _, _, height, width = require_rank(x, 4)
    left, top, right, bottom = per_axis("border", border, 4, 0)
    if min(left, top, right, bottom, *scale) < 0:
        raise ModelError("border and scale cannot be negative")
    rows, columns = per_axis("scale", scale, 2, 0) if scale else (height - top - bottom, width - left - right)
    for axis, start, size in (2, top, rows), (3, left, columns):
        end = start + size
        g.require(end, "<=", x.shape[axis], "cannot crop up to {} of {}", end, x.shape[axis])
        x = g.narrow(x, axis, start, g.as_size(size))
    return x


@importer("MeanVarianceNormalization")
def standardize_images(
    g: Builder, x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    """Opset 9 gave the name to a standard operator with other attributes."""
    require_rank(x, 4)
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    return mean_variance_normalization(g, x, axes=axes) if normalize_variance else x - g.mean(x, axes)
