"""Window functions and mel filter banks."""

from __future__ import annotations

import math

from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.frontends.onnx.sizes import one_size, scalar, settled
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import DType, Value
from graphkiln.ops import Builder

_COSINE_SERIES = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}
_MEL_KNEE_HERTZ = 700


def _cosine_sum(g: Builder, size: Value, series: tuple[float, ...], periodic: int, code: int) -> Value:
    length = settled(g, one_size(g, size))
    angles = g.cast(g.iota(length), DType.FLOAT64) * math.tau / (length if periodic else length - 1)
    terms = (g.apply("cos", angles * order) * weight for order, weight in enumerate(series[1:], 1))
    return g.cast(sum(terms, g.constant(series[0], DType.FLOAT64)), element_type(code))


@importer(*_COSINE_SERIES)
def window(g: Builder, size: Value, *, node: NodeInfo, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum(g, size, _COSINE_SERIES[node.operator], periodic, output_datatype)


@importer("HammingWindow", since=29)
def hamming_window(
    g: Builder,
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
) -> Value:
    return _cosine_sum(g, size, (alpha, -beta), periodic, output_datatype)


@importer("MelWeightMatrix")
def mel_weight_matrix(
    g: Builder,
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """Triangles whose corners are evenly spaced in mels, and then rounded down to frequency bins."""
    bands, length = (settled(g, one_size(g, x)) for x in (num_mel_bins, dft_length))
    rate, *edges = (
        g.cast(scalar(g, x), DType.FLOAT64) for x in (sample_rate, lower_edge_hertz, upper_edge_hertz)
    )
    low, high = (g.apply("log1p", edge / _MEL_KNEE_HERTZ) for edge in edges)  # the mel's unit cancels out
    mels = g.cast(g.iota(bands + 2), DType.FLOAT64) * ((high - low) / (bands + 2)) + low
    corners = g.apply("floor", g.apply("expm1", mels) * _MEL_KNEE_HERTZ * (length + 1) / rate)
    left, peak, right = (g.narrow(corners, 0, start, bands) for start in range(3))
    at = g.cast(g.iota(length // 2 + 1), DType.FLOAT64)[:, None]
    slope = g.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
    return g.cast(
        g.where(g.apply("eq", at, peak), 1, g.apply("max", slope, 0)), element_type(output_datatype)
    )
