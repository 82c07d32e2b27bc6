"""Folds padding into the window that reads it."""

from __future__ import annotations

import dataclasses

from graphkiln.ir import Node, Value, dims
from graphkiln.ops import Builder, Conv, Pad, Pool, Window
from graphkiln.ops.reductions import identity_of
from graphkiln.passes.engine import rewrite
from graphkiln.passes.matching import never_negative, uniform


@rewrite(Conv, Pool)
def fold_padding(g: Builder, node: Node) -> Value | None:
    pad = node.inputs[0].producer
    if not isinstance(pad.op, Pad) or {*pad.op.before[:2], *pad.op.after[:2]} != {0}:
        return None
    x, fill = pad.inputs[0], uniform(pad.inputs[1])
    before = tuple(a + b for a, b in zip(node.op.window.before, pad.op.before[2:], strict=True))
    window = dataclasses.replace(node.op.window, before=before)
    is_neutral = fill == (0 if isinstance(node.op, Conv) else identity_of(node.op.combine, x.dtype))
    if is_neutral or (fill == 0 and never_negative(x) and _always_meets(window, x)):
        return g.emit(dataclasses.replace(node.op, window=window), x, *node.inputs[1:])
    return None


def _always_meets(window: Window, x: Value) -> bool:
    """Whether every window holds an element of `x`, so that padding alone never sets a maximum."""
    fields = zip(window.kernel, window.before, window.overhang(x.shape[2:]), x.shape[2:], strict=True)
    return set(window.dilations) == {1} and all(
        dims.known_le(dims.maximum(before, after) + 1, kernel) and dims.known_le(1, size)
        for kernel, before, after, size in fields
    )


RULES = (fold_padding,)
