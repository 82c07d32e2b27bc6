"""CDist, which skl2onnx writes for nearest neighbours and Gaussian processes."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Literal

from graphkiln.frontends.onnx.operators.microsoft import microsoft
from graphkiln.ir import Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import require_rank, transposed
from graphkiln.ops.shape_rules import common_dtype

_FEW_FEATURES = 6  # up to here the sum of squared differences is short enough to be one kernel


@microsoft("CDist")
def distances(
    g: Builder, a: Value, b: Value, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean"
) -> Value:
    """Between each row of `a` and each row of `b`."""
    dtype = common_dtype(a.tensor, b.tensor)
    features = g.same_size(require_rank(a, 2, "A")[1], require_rank(b, 2, "B")[1], "the widths of A and B")
    a, b = g.widen(a), transposed(g, g.widen(b))
    if isinstance(features, int) and 0 < features <= _FEW_FEATURES:
        # Close points keep their digits this way, which matters for coordinates far from the origin.
        gaps = (a[:, feature, None] - b[feature] for feature in range(features))
        squares = reduce(operator.add, (gap * gap for gap in gaps))
    else:
        lengths = g.reduce("add", a * a, [1]) + g.reduce("add", b * b, [0])
        squares = g.apply("max", lengths - 2 * (a @ b), 0)  # rounding may take it below 0
    return g.cast(g.apply("sqrt", squares) if metric == "euclidean" else squares, dtype)
