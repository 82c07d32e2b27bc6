import ml_dtypes
import numpy as np
import pytest

import graphkiln
from graphkiln.errors import GraphkilnError
from tests.onnx_models import (
    assert_same,
    check_node,
    const,
    node_model,
    onnxruntime_outputs,
    random,
    run_node,
    tensor,
)

MICROSOFT = {"domain": "com.microsoft"}
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = {**SWIGLU, "activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 1.5}
EXPERTS, OUTER, INNER = 5, 32, 64
X, SCORES = random(2, 3, OUTER), random(6, EXPERTS)


def shapes(attributes):
    return (EXPERTS, INNER * (1 + ("swiglu_fusion" in attributes)), OUTER), (EXPERTS, OUTER, INNER)


def floats(attributes):
    return [const(x) for shape in shapes(attributes) for x in (random(*shape) / 6, random(*shape[:2]))]


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def quantised(attributes, has_zeros=False):
    bits, block = attributes.get("expert_weight_bits", 4), attributes.get("block_size")
    layers, zeros = [], []
    for experts, columns, depth in shapes(attributes):
        scales = abs(random(experts, columns, *([depth // block] if block else []))) / 2**bits / 2
        layers += [random_bytes(experts, columns, depth * bits // 8), scales, random(experts, columns)]
        zeros.append(random_bytes(*scales.shape[:-1], -(-scales.shape[-1] * bits // 8)))
    return [*map(const, layers), None, None, None, *(const(x) if has_zeros else None for x in zeros)]


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"k": 2, "activation_type": "gelu"},
        {"k": EXPERTS, "activation_type": "silu"},
        {"k": 3, "activation_type": "identity", "normalize_routing_weights": 1},
        {"k": 2, **CLAMPED},
    ],
)
def test_mixture_of_experts(target, attributes):
    program = check_node(target, "MoE", [X, SCORES, *floats(attributes)], **MICROSOFT, **attributes)
    assert target == "ref" or not program.fallbacks


@pytest.mark.parametrize(
    ("attributes", "has_zeros"),
    [
        ({"k": 2, **CLAMPED}, False),
        ({"k": 2, "block_size": 16, **SWIGLU}, True),
        ({"k": 2, "block_size": 32, "activation_type": "silu"}, False),
        ({"k": 1}, True),
        ({"k": 2, "expert_weight_bits": 8, "activation_type": "gelu"}, True),
        ({"k": 3, "expert_weight_bits": 2, "block_size": 16, **SWIGLU}, True),
    ],
)
def test_quantised_experts(target, attributes, has_zeros):
    inputs = [X, SCORES, *quantised(attributes, has_zeros)]
    program = check_node(target, "QMoE", inputs, **MICROSOFT, **attributes)
    assert target == "ref" or not program.fallbacks


@pytest.mark.parametrize("normalised", [0, 1])
def test_other_weights_than_those_that_choose(target, normalised):
    inputs = [X, SCORES, *quantised({}), None, random(6, EXPERTS, seed=1) + 1]
    check_node(target, "QMoE", inputs, k=2, normalize_routing_weights=normalised, **MICROSOFT)


@pytest.mark.parametrize(
    ("kind", "block", "dtype"),
    [("fp4", 32, ml_dtypes.float8_e8m0fnu), ("nvfp4", 16, ml_dtypes.float8_e4m3fn)],
)
def test_floats_of_four_bits(target, kind, block, dtype):
    options, factors = {"k": 2, **SWIGLU, **MICROSOFT}, 1 + abs(random(EXPERTS))
    inputs = [X, SCORES, *quantised(options | {"block_size": block}), None, None, *[const(factors)] * 2]
    paired_along_columns, as_floats = list(inputs), [X, SCORES]
    for at in (2, 5):
        packed, scales = inputs[at].value, inputs[at + 1].value.astype(dtype)
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:2], -1)
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * factors[:, None, None]
        as_floats += [const(values * scales.astype(np.float32).repeat(block, 2)), inputs[at + 2]]
        paired_along_columns[at] = const((codes[:, ::2] | codes[:, 1::2] << 4).swapaxes(1, 2))
        inputs[at + 1] = paired_along_columns[at + 1] = const(scales)
    # ONNX Runtime rounds the activations for these weights, so its MoE gives the exact result.
    expected = onnxruntime_outputs(*node_model("MoE", as_floats, **options))
    options |= {"quant_type": kind, "block_size": block}
    check_node(target, "QMoE", inputs, expected, atol=1e-4, weights_prepacked=1, **options)
    check_node(target, "QMoE", paired_along_columns, expected, atol=1e-4, **options)


@pytest.mark.parametrize("operator", ["MoE", "QMoE"])
def test_one_program_serves_any_number_of_tokens(operator):
    weights = floats(SWIGLU) if operator == "MoE" else quantised(SWIGLU)
    proto, _ = node_model(operator, [X[0], SCORES, *weights], k=2, **SWIGLU, **MICROSOFT)
    for declared, width in zip(proto.graph.input, (OUTER, EXPERTS), strict=True):
        declared.type.CopyFrom(tensor(np.float32, ["tokens", width]))
    program = graphkiln.compile(proto)
    for tokens in (1, 100, 7):
        feeds = {"x0": random(tokens, OUTER), "x1": random(tokens, EXPERTS).round()}  # with ties
        assert_same(list(program.run(feeds).values()), onnxruntime_outputs(proto, feeds))
    assert program.run({"x0": random(0, OUTER), "x1": random(0, EXPERTS)})["y0"].shape == (0, OUTER)


@pytest.mark.parametrize("operator", ["MoE", "QMoE"])
def test_weights_that_are_inputs(target, operator):
    weights = [x and x.value for x in (floats({}) if operator == "MoE" else quantised({}, True))]
    check_node(target, operator, [X, SCORES, *weights], k=2, **MICROSOFT)


def test_all_experts_share_one_product_for_each_layer():
    proto, feeds = node_model("QMoE", [X, SCORES, *quantised({}, has_zeros=True)], k=2, **MICROSOFT)
    kernels = graphkiln.compile(proto).profile(feeds, runs=1).kernels
    assert sum(kernel.kind == "Product" for kernel in kernels) == 2


def test_an_expert_that_nobody_chose_does_not_count(target):
    weights, scores = floats({}), SCORES.copy()
    weights[0].value[1], scores[:, 1] = np.nan, -9
    check_node(target, "MoE", [X, scores, *weights], k=2, **MICROSOFT)


def test_experts_that_need_different_code(target):
    inputs = quantised({}, has_zeros=True)
    inputs[-1].value[1], inputs[-1].value[3:] = 0x33, 0x88  # a zero point for a whole matrix is compiled in
    check_node(target, "QMoE", [X, SCORES, *inputs], k=3, **MICROSOFT)


def test_the_layouts_of_a_gate_agree(target):
    first, bias, *second = floats(SWIGLU)
    options = {"k": 2, **CLAMPED, **MICROSOFT}
    expected = onnxruntime_outputs(*node_model("MoE", [X, SCORES, first, bias, *second], **options))
    gate, linear = ([x.value[:, start::2] for x in (first, bias)] for start in (0, 1))
    halves = [const(np.concatenate(pair, 1)) for pair in zip(gate, linear, strict=True)]
    check_node(target, "MoE", [X, SCORES, *halves, *second], expected, **options | {"swiglu_fusion": 2})
    apart = [X, SCORES, *map(const, gate), *second, *map(const, linear)]
    check_node(target, "MoE", apart, expected, **options | {"swiglu_fusion": 0})


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"k": 6}, "k is 6"),
        ({"activation_type": "swiglu"}, "swiglu_fusion"),
        ({"weights_prepacked": 1}, "prepacked"),
        (SWIGLU, "cannot reshape"),
    ],
)
def test_experts_that_make_no_sense_are_refused(attributes, cause):
    with pytest.raises(GraphkilnError, match=cause):
        run_node("ref", "QMoE", [X, SCORES, *quantised({})], **MICROSOFT, **attributes)
