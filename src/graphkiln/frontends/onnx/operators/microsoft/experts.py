"""MoE and QMoE. Tokens are sorted by the experts that they chose, so that each expert is one product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.activations import swish
from graphkiln.frontends.onnx.operators.attribute_groups import grouping
from graphkiln.frontends.onnx.operators.microsoft import Flag, microsoft
from graphkiln.frontends.onnx.operators.microsoft.expert_weights import Layer, Quantised, of_floats
from graphkiln.ir import DType, Value, dims
from graphkiln.ops import Builder, Cumulative, Softmax, Sort
from graphkiln.ops.lowerings.operands import flipped, require_positive, require_rank


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """The attributes that MoE and QMoE share."""

    k: int = 1
    normalize_routing_weights: Flag = 0
    use_sparse_mixer: Flag = 0  # ONNX Runtime's CPU provider ignores it
    activation_type: Literal["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"] = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: Literal[0, 1, 2] = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: Flag = 0

    @property
    def is_gated(self) -> bool:
        return self.activation_type in ("swiglu", "geglu")

    def first_width(self, inner: int, third: Value | None) -> int:
        """Of the first layer, which holds the third too where they are fused."""
        if self.is_gated and bool(self.swiglu_fusion) == (third is not None):
            raise ModelError(f"{self.activation_type} needs either swiglu_fusion or fc3 weights")
        return 2 * inner if self.is_gated and self.swiglu_fusion else inner

    def chosen(self, g: Builder, scores: Value) -> Value:
        """`[tokens, k]`. Of equal scores the last wins, as in ONNX Runtime."""
        experts = g.assume(scores.shape[1])
        if not 1 <= self.k <= experts:
            raise ModelError(f"k is {self.k}, but must be from 1 to the {experts} experts")
        return experts - 1 - g.emit(Sort(1, self.k, descending=True), flipped(g, scores, 1))

    def activated(self, g: Builder, x: Value, third: Value | None = None) -> Value:
        kind, limit = self.activation_type, self.swiglu_limit
        if third is None and self.is_gated:
            half = x.shape[1] // 2
            starts, step = ((0, 1), 2) if self.swiglu_fusion == 1 else ((0, half), 1)
            x, third = (g.narrow(x, 1, start, half, step) for start in starts)
        if kind == "swiglu" and third is not None:
            third = g.clip(third, -limit, limit) + self.activation_beta
            if self.swiglu_limit_after_activation:
                return g.apply("min", swish(g, x, alpha=self.activation_alpha), limit) * third
            return swish(g, g.apply("min", x, limit), alpha=self.activation_alpha) * third
        if kind in ("gelu", "geglu"):
            x = g.apply("gelu_tanh", x)
        elif kind == "silu":
            x = swish(g, x)
        elif kind != "identity":
            x = g.apply("max", x, 0)
            x = x * x if kind == "relu2" else x
        return x if third is None else x * third

    def mixed(self, g: Builder, x: Value, chosen: Value, shares: Value, layers: Sequence[Layer]) -> Value:
        """`layers` are the first, the second, and any third. A share that is not positive adds nothing."""
        first, second, *third = layers
        tokens, experts = chosen.shape[0], first.stacks[0].shape[0]
        picks = g.flatten(chosen)
        order = g.emit(Sort(0, picks.shape[0]), picks)
        owners = g.gather(picks, 0, order)
        ones, blank = g.full(picks.shape, 1, DType.INT64), g.full([experts + 1], 0, DType.INT64)
        edges = g.emit(Cumulative("add", 0), g.scatter(blank, 0, [picks + 1], ones, "add"))

        def through(layer: Layer, rows: Value) -> Value:
            y = g.emit(layer.op, rows, edges, *layer.stacks)
            return y if layer.bias is None else y + g.gather(g.widen(layer.bias), 0, owners)

        rows = g.gather(g.reshape(g.widen(x), (tokens, x.shape[-1])), 0, order / self.k)
        rows = through(second, self.activated(g, *(through(layer, rows) for layer in (first, *third))))
        places = g.scatter(ones, 0, [order], g.iota(order.shape[0]))
        rows, shares = g.gather(rows, 0, g.reshape(places, chosen.shape)), shares[:, :, None]
        total = g.reduce("add", g.where(shares <= 0, 0, rows * shares), [1])
        return g.cast(g.reshape(total, x.shape), x.dtype)


takes_mixture = grouping("mixture", Mixture)


def _sizes(g: Builder, x: Value, second: Value, per_element: int = 1) -> tuple[int, int, int]:
    """The number of experts, and their outer and inner widths."""
    if x.rank not in (2, 3) or not x.dtype.is_float:
        raise ModelError(f"the input must be floats of rank 2 or 3, not {x.type}")
    experts, *matrix = map(g.assume, require_rank(second, 3, "fc2_experts_weights"))
    outer = g.assume(x.shape[-1])
    inner = math.prod(matrix) * per_element // max(outer, 1)
    require_positive(hidden_size=outer, inter_size=inner)
    return experts, outer, inner


def _by_token(g: Builder, scores: Value, x: Value, experts: int) -> Value:
    shape = dims.product(x.shape[:-1]), experts
    return g.widen(g.with_shape(scores, shape, "the router's sizes and those of the tokens and experts"))


def _shares(g: Builder, scores: Value, chosen: Value, sum_to_one: bool) -> Value:
    if sum_to_one:
        return g.emit(Softmax(1), g.take_along(scores, 1, chosen))
    return g.take_along(g.emit(Softmax(1), scores), 1, chosen)


@microsoft("MoE")
@takes_mixture
def mixture_of_experts(
    g: Builder,
    x: Value,
    scores: Value,
    weights1: Value,
    bias1: Value | None,
    weights2: Value,
    bias2: Value | None = None,
    weights3: Value | None = None,
    bias3: Value | None = None,
    *,
    mixture: Mixture,
) -> Value:
    experts, outer, inner = _sizes(g, x, weights2)
    layers = [
        of_floats(g, weights1, bias1, (experts, mixture.first_width(inner, weights3), outer)),
        of_floats(g, weights2, bias2, (experts, outer, inner)),
    ]
    if weights3:
        layers.append(of_floats(g, weights3, bias3, (experts, inner, outer)))
    scores = _by_token(g, scores, x, experts)
    chosen = mixture.chosen(g, scores)
    shares = _shares(g, scores, chosen, bool(mixture.normalize_routing_weights))
    return mixture.mixed(g, x, chosen, shares, layers)


@microsoft("QMoE")
@takes_mixture
def quantised_mixture_of_experts(
    g: Builder,
    x: Value,
    scores: Value,
    weights1: Value,
    scales1: Value,
    bias1: Value | None,
    weights2: Value,
    scales2: Value,
    bias2: Value | None = None,
    weights3: Value | None = None,
    scales3: Value | None = None,
    bias3: Value | None = None,
    zeros1: Value | None = None,
    zeros2: Value | None = None,
    zeros3: Value | None = None,
    router_weights: Value | None = None,
    factors1: Value | None = None,
    factors2: Value | None = None,
    *,
    mixture: Mixture,
    quant_type: Literal["int", "fp4", "nvfp4"] = "int",
    block_size: int = 0,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    fc1_expert_weight_bits: Literal[2, 4, 8] | None = None,
    fc2_expert_weight_bits: Literal[2, 4, 8] | None = None,
    fc3_expert_weight_bits: Literal[2, 4, 8] | None = None,
    weights_prepacked: Literal[-1, 0, 1] = -1,
    accuracy_level: int = 0,  # 4 allows activations of 8 bits
) -> Value:
    bits1, bits2, bits3 = (
        bits or expert_weight_bits
        for bits in (fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)
    )
    experts, outer, inner = _sizes(g, x, weights2, 8 // bits2)
    form = Quantised(quant_type, block_size, weights_prepacked == 1, 8 if accuracy_level == 4 else 32)
    shape = experts, mixture.first_width(inner, weights3), outer
    layers = [
        form.layer(g, weights1, bias1, shape, bits1, scales1, zeros1, factors1),
        form.layer(g, weights2, bias2, (experts, outer, inner), bits2, scales2, zeros2, factors2),
    ]
    if weights3:
        layers.append(
            form.layer(g, weights3, bias3, (experts, inner, outer), bits3, scales3, zeros3, factors1)
        )
    scores = _by_token(g, scores, x, experts)
    chosen = mixture.chosen(g, scores)
    if router_weights is None:
        # For integer weights, ONNX Runtime normalises whatever the attribute says.
        shares = _shares(g, scores, chosen, bool(mixture.normalize_routing_weights) or quant_type == "int")
        return mixture.mixed(g, x, chosen, shares, layers)
    shares = g.take_along(_by_token(g, router_weights, x, experts), 1, chosen)
    if mixture.normalize_routing_weights:
        total = g.reduce("add", shares, [1])
        shares = g.where(g.apply("eq", total, 0), 0, shares / total)
    return mixture.mixed(g, x, chosen, shares, layers)
