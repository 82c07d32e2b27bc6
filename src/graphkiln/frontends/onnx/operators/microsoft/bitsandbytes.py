"""MatMulBnb4: weights of 4 bits, each of which picks one of 16 levels, as bitsandbytes stores them."""

from __future__ import annotations

from typing import Literal

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.ir import DType, Value, run_graph
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import require_positive, transposed

_FP4 = [sign * level for sign in (1, -1) for level in (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)]
_NF4 = [  # quantiles of the normal distribution
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
]  # fmt: skip


@microsoft("MatMulBnb4")
def matmul_bnb4(
    g: Builder,
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: int = 1,
    training_mode: int = 0,  # does not change the result
) -> Value:
    require_positive(K=K, N=N, block_size=block_size)
    if b.dtype is not DType.UINT8:
        raise ModelError(f"packed weights must be uint8, not {b.dtype}")
    levels = np.array(_NF4 if quant_type else _FP4, np.float32)
    by_byte = np.stack([levels.repeat(16), np.tile(levels, 16)], 1)  # the high bits come first

    def unpacked(g: Builder, packed: Value, scales: Value) -> Value:
        packed = _first(g, packed, -(-N * K // 2), "bytes of weights")
        scales = _first(g, g.cast(scales, DType.FLOAT32), -(-N * K // block_size), "scales")
        steps = g.flatten(g.gather(g.constant(by_byte), 0, g.cast(packed, DType.INT32)))
        return g.reshape(
            g.narrow(steps, 0, 0, N * K) * g.gather(scales, 0, g.iota(N * K) / block_size), (N, K)
        )

    if b.data is None or absmax.data is None:
        weights = unpacked(g, b, absmax)
    else:  # folding would refuse to grow a weight, and no kernel reads uneven levels
        once = Builder()
        graph = once.finish([unpacked(once, once.input(b.type), once.input(absmax.type))])
        weights = g.constant(run_graph(graph, [b.data, absmax.data])[0])
    return g.cast(g.matmul(a, transposed(g, weights, transB), DType.FLOAT32), a.dtype)


def _first(g: Builder, x: Value, count: int, what: str) -> Value:
    g.require(count, "<=", x.tensor.size, "expected {} " + what + ", but there are {}", count, x.tensor.size)
    return g.narrow(g.flatten(x), 0, 0, count)
