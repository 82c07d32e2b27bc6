"""Putting the contents of windows back into an image."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.ir import Shape, TensorType, Value, dims
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.lowerings.positions import all_inside, flat_position, tap_positions
from graphkiln.ops.windows import Window


@dataclass(frozen=True)
class OverlapAdd(Composite):
    """Takes `[planes, *kernel, *output]`, and gives `[planes, *space]`: the sum of the taps at each place."""

    window: Window
    space: Shape

    def infer(self, taps: TensorType) -> TensorType:
        if taps.shape[1:] != (*self.window.kernel, *self.window.output):
            raise ModelError(f"{taps} does not hold windows of {list(self.window.kernel)}")
        return TensorType(taps.dtype, (taps.shape[0], *self.space))

    def decompose(self, g: Builder, taps: Value) -> Value:
        planes, area, positions = taps.shape[0], dims.product(self.space), tap_positions(g, self.window)
        # Whatever falls in the padding goes to one spare element, which is then dropped.
        targets = g.where(all_inside(positions, self.space), flat_position(positions, self.space), area)
        image = g.scatter(g.full((planes, area + 1), 0, taps.dtype), 1, [targets], taps, "add")
        return g.reshape(g.narrow(image, 1, 0, area), (planes, *self.space))
