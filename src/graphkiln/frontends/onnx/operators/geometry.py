"""Turns the attributes that convolutions and pools share into a `Window`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.attribute_groups import grouping
from graphkiln.frontends.onnx.sizes import usually
from graphkiln.ir import Dim, Shape, dims
from graphkiln.ops import Builder, Window


def per_axis(attribute: str, values: Sequence[int], count: int, default: int) -> tuple[int, ...]:
    if values and len(values) != count:
        raise ModelError(f"{attribute} has {len(values)} values, but needs {count}")
    return tuple(values) or (default,) * count


@dataclass(frozen=True, kw_only=True)
class Geometry:
    kernel_shape: Sequence[int] = ()
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()  # before each axis, and then after each
    auto_pad: Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET"

    def completed(self, rank: int) -> Geometry:
        """Checked, and with the defaults spelled out for each axis."""
        if not self.kernel_shape:
            raise ModelError("attribute 'kernel_shape' is missing")
        if min(*self.kernel_shape, *self.strides, *self.dilations, 1) < 1:
            raise ModelError("kernel_shape, strides and dilations must be positive")
        auto_pad = self.auto_pad or "NOTSET"
        return Geometry(
            kernel_shape=per_axis("kernel_shape", self.kernel_shape, rank, 1),
            strides=per_axis("strides", self.strides, rank, 1),
            dilations=per_axis("dilations", self.dilations, rank, 1),
            pads=per_axis("pads", self.pads if auto_pad == "NOTSET" else (), 2 * rank, 0),
            auto_pad=auto_pad,
        )

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def span(self, axis: int) -> int:
        return (self.kernel_shape[axis] - 1) * self.dilations[axis] + 1

    def padding(self, axis: int, size: Dim) -> tuple[Dim, Dim]:
        """Before and after an axis that a window slides along."""
        if not self.is_same:
            return self.pads[axis], self.pads[len(self.kernel_shape) + axis]
        stride = self.strides[axis]
        return self._shared((dims.ceil_div(size, stride) - 1) * stride + self.span(axis) - size)

    def _shared(self, total: Dim) -> tuple[Dim, Dim]:
        total = dims.maximum(total, 0)
        half = total // 2
        return (half, total - half) if self.auto_pad == "SAME_UPPER" else (total - half, half)

    def sliding(self, g: Builder, space: Shape, ceil_mode: int | None = None) -> Window:
        """Only pools have a `ceil_mode`."""
        befores, output = [], []
        for axis, (size, stride) in enumerate(zip(space, self.strides, strict=True)):
            before, after = self.padding(axis, size)
            room = before + size + after - self.span(axis)
            if self.is_same:
                count = dims.ceil_div(size, stride)
            elif ceil_mode and self.auto_pad == "NOTSET":
                # A window that would start in the padding at the end is dropped.
                count = dims.minimum(dims.ceil_div(room, stride) + 1, dims.ceil_div(before + size, stride))
            else:
                count = room // stride + 1
                if ceil_mode == 0 and stride > 1 and not dims.is_late(room) and not usually(g, 0, room):
                    # ONNX's shape inference rounds toward 0, so a map a little too small has one window.
                    count = dims.maximum(count, dims.less(-stride, room) * dims.minimum(size, 1))
            befores.append(before)
            output.append(count)
        return self._window(g, befores, output)

    def spreading(
        self, g: Builder, space: Shape, output_padding: Sequence[int] = (), output_shape: Sequence[int] = ()
    ) -> Window:
        """The window of a transposed convolution."""
        rank = len(space)
        extra = per_axis("output_padding", output_padding, rank, 0)
        wanted = per_axis("output_shape", output_shape[-rank:], rank, 0)
        befores, output = [], []
        for axis, (size, stride) in enumerate(zip(space, self.strides, strict=True)):
            full = (size - 1) * stride + self.span(axis) + extra[axis]
            if output_shape or self.is_same:
                count = wanted[axis] if output_shape else size * stride
                before, _ = self._shared(full - count)
            else:
                before, after = self.padding(axis, size)
                count = full - before - after
            befores.append(before)
            output.append(count)
        return self._window(g, befores, output)

    def _window(self, g: Builder, before: Sequence[Dim], output: Sequence[Dim]) -> Window:
        sizes = tuple(g.as_size(size, "the size of the output") for size in output)
        return Window(
            tuple(self.kernel_shape), tuple(self.strides), tuple(self.dilations), tuple(before), sizes
        )


takes_geometry = grouping("geometry", Geometry)
