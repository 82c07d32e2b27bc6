"""Activation functions. Those of several steps are computed in float32 at least, and rounded once."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import NodeInfo, importer
from graphkiln.ir import Value
from graphkiln.ops import Builder
from graphkiln.ops.lowerings.operands import along_channels, as_float

Approximation: TypeAlias = Literal["none", "tanh"]


def activation(operator: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Register a formula, which then sees wide floats whatever the type of the node's inputs."""

    def register(formula: Callable[..., Value]) -> Callable[..., Value]:
        @wraps(formula)
        def rounded(g: Builder, *inputs: Value, **attributes: Any) -> Value:
            return g.cast(formula(g, *(as_float(g, x) for x in inputs), **attributes), inputs[0].dtype)

        return importer(operator)(rounded)

    return register


@importer("Relu")
def relu(g: Builder, x: Value) -> Value:
    return g.apply("max", x, 0)


@importer("PRelu")
def parametric_relu(g: Builder, x: Value, slope: Value, *, node: NodeInfo) -> Value:
    if node.opset < 7 and slope.rank == 1:
        slope = along_channels(g, slope, x.rank)
    return g.where(x < 0, x * slope, x)


@activation("LeakyRelu")
def leaky_relu(g: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return g.where(x < 0, x * alpha, x)


@activation("ThresholdedRelu")
def thresholded_relu(g: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return g.where(x > alpha, x, 0)


@activation("Elu")
def elu(g: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return g.where(x < 0, g.apply("expm1", x) * alpha, x)


@activation("Selu")
def selu(
    g: Builder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return elu(g, x, alpha=alpha) * gamma


@activation("Celu")
def celu(g: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return g.where(x < 0, g.apply("expm1", x / alpha) * alpha, x)


@activation("Shrink")
def shrink(g: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return g.where(x < -lambd, x + bias, g.where(x > lambd, x - bias, 0))


@activation("HardSigmoid")
def hard_sigmoid(g: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return g.clip(x * alpha + beta, 0, 1)


@activation("HardSwish")
def hard_swish(g: Builder, x: Value) -> Value:
    return x * hard_sigmoid(g, x, alpha=1 / 6)


@activation("Softsign")
def softsign(g: Builder, x: Value) -> Value:
    return x / (g.apply("abs", x) + 1)


@activation("Softplus")
def softplus(g: Builder, x: Value) -> Value:
    return relu(g, x) + g.apply("log1p", g.apply("exp", -g.apply("abs", x)))


@activation("Mish")
def mish(g: Builder, x: Value) -> Value:
    return x * g.apply("tanh", softplus(g, x))


@activation("Swish")
def swish(g: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return x * g.apply("sigmoid", x if alpha == 1 else x * alpha)


@importer("Gelu")
def gelu(g: Builder, x: Value, *, approximate: Approximation = "none") -> Value:
    return g.apply("gelu" if approximate == "none" else "gelu_tanh", x)


@activation("SwiGLU")
def swish_gate(g: Builder, gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return swish(g, gate, alpha=alpha) * g.with_shape(x, gate.shape)


@activation("GeGLU")
def gelu_gate(g: Builder, gate: Value, x: Value, *, approximate: Approximation = "none") -> Value:
    return gelu(g, gate, approximate=approximate) * g.with_shape(x, gate.shape)


# These two left the standard in opset 10, but live on in recurrent layers and in old converters.


@activation("Affine")
def affine(g: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@activation("ScaledTanh")
def scaled_tanh(g: Builder, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return g.apply("tanh", x * beta) * alpha


_BY_NAME: dict[str, Callable[..., Value]] = {
    "affine": affine,
    "elu": elu,
    "hardsigmoid": hard_sigmoid,
    "hardswish": hard_swish,
    "leakyrelu": leaky_relu,
    "relu": relu,
    "scaledtanh": scaled_tanh,
    "selu": selu,
    "sigmoid": lambda g, x: g.apply("sigmoid", x),
    "softplus": softplus,
    "softsign": softsign,
    "tanh": lambda g, x: g.apply("tanh", x),
    "thresholdedrelu": thresholded_relu,
}


def by_name(name: str) -> Callable[..., Value]:
    """For the operators that name an activation in an attribute."""
    if name.lower() not in _BY_NAME:
        raise ModelError(f"unknown activation {name!r}: expected one of {', '.join(_BY_NAME)}")
    return _BY_NAME[name.lower()]
