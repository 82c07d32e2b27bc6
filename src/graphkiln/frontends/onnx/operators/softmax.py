"""Softmax, LogSoftmax and Hardmax, and the Log that ends a spelled-out LogSoftmax."""

from __future__ import annotations

from collections.abc import Callable

from graphkiln.frontends.onnx.operators.ordering import position_of
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.ir import Node, Value, dims
from graphkiln.ops import Builder, Elementwise, Reduce, Softmax
from graphkiln.ops.normalisation import LogSoftmax, log_of_total
from graphkiln.ops.shape_rules import normal_axis


def log_softmax(g: Builder, x: Value, axis: int) -> Value:
    return g.emit(LogSoftmax(axis), x)


@importer("Log")
def logarithm(g: Builder, x: Value) -> Value:
    """ONNX's tests hold a spelled-out LogSoftmax to the operator's accuracy, and so on `ref` too."""
    match x.producer:
        case Node(Reduce("add", axes), (powers,)) if powers.producer.op == Elementwise("exp"):
            (shifted,) = powers.producer.inputs
            if _is_less_its_peak(shifted, axes):
                return g.cast(log_of_total(g, g.widen(shifted), axes), x.dtype)
    return g.apply("log", x)


def _is_less_its_peak(shifted: Value, axes: tuple[int, ...]) -> bool:
    if shifted.producer.op != Elementwise("sub"):
        return False
    x, peak = shifted.producer.inputs
    return peak.producer.op == Reduce("max", axes) and peak.producer.inputs == (x,)


def _hardmax(g: Builder, x: Value, axis: int) -> Value:
    return g.cast(g.apply("eq", g.positions(x.shape, axis), position_of(g, "max", x, axis)), x.dtype)


_ALONG_AXIS: dict[str, Callable[[Builder, Value, int], Value]] = {
    "Softmax": lambda g, x, axis: g.emit(Softmax(axis), x),
    "LogSoftmax": log_softmax,
    "Hardmax": _hardmax,
}


@importer(*_ALONG_AXIS, since=13)
def along_axis(g: Builder, x: Value, *, node: NodeInfo, axis: int = -1) -> Value:
    return _ALONG_AXIS[node.operator](g, x, normal_axis(axis, x.rank))


@importer(*_ALONG_AXIS)
def along_trailing_axes(g: Builder, x: Value, *, node: NodeInfo, axis: int = 1) -> Value:
    return g.reshape(along_axis(g, merged_from(g, x, axis), node=node), x.shape)


def merged_from(g: Builder, x: Value, axis: int) -> Value:
    """Before opset 13, these operators took all the axes from `axis` on as one."""
    axis = normal_axis(axis, x.rank)
    return g.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
