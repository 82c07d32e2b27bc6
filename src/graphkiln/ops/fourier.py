"""The step that a Fourier transform of any length can be built on."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.ir import Dim, DType, TensorType, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.control import counted_loop


def bits_below(g: Builder, limit: Dim) -> Value:
    """How many powers of 2 are less than `limit`."""
    is_below = g.apply("shl", 1, g.iota(62)) < limit
    return g.reshape(g.reduce("add", g.cast(is_below, DType.INT64), [0]), ())


@dataclass(frozen=True)
class Radix2Transform(Composite):
    """The Fourier transform of `[rows, 2, n]`: real parts, then imaginary ones. `n` must be a power of 2.

    The second operand is `[2, n // 2]`, and holds `exp(-2 pi i * k / n)` in the same way.
    """

    def infer(self, z: TensorType, roots: TensorType) -> TensorType:
        if z.rank != 3 or z.shape[1] != 2 or roots != TensorType(z.dtype, (2, z.shape[2] // 2)):
            raise ModelError(f"cannot transform {z} with roots {roots}")
        return z

    def decompose(self, g: Builder, z: Value, roots: Value) -> Value:
        """Stockham's order of the stages, which needs no reversal of bits."""
        n = z.shape[2]

        def stage(level: Value, old: Value) -> list[Value]:
            at, span = g.iota(n), g.apply("shl", 1, level)
            start = g.apply("shr", at, level + 1) * span
            a, b = (g.gather(old, 2, start + (at & (span - 1)) + shift) for shift in (0, n // 2))
            gap, root = a - b, g.gather(roots, 1, start)
            real, imaginary = gap[:, 0], gap[:, 1]
            turned = g.stack([real * root[0] - imaginary * root[1], real * root[1] + imaginary * root[0]], 1)
            return [g.where(g.apply("eq", at & span, 0), a + b, turned)]

        return counted_loop(g, bits_below(g, n), stage, z)[0]
