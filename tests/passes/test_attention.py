import numpy as np
import pytest

from graphkiln.ir import DType, Symbol, run_graph
from graphkiln.ops import Attention, Softmax, attend
from graphkiln.passes import optimise
from tests.passes.harness import M, N, assert_same_meaning, build, optimised, steps, tensor, weights

QUERIES, KEYS = tensor(N, 4, 3, 8), tensor(N, 4, M, 8)
MASK = tensor(N, 1, 1, M, dtype=DType.BOOL)


def flipped(g, x):
    return g.move_axis(x, -1, -2)


def softmax(g, x):
    return g.emit(Softmax(x.rank - 1), x)


def only_attention(graph):
    (node,) = (node for node in graph.nodes if isinstance(node.op, Attention))
    return node


@pytest.mark.parametrize(
    ("adjust", "expected"),
    [
        (lambda g, s, mask: s, ""),
        (lambda g, s, mask: s / 3 + g.cast(mask, s.dtype), "mul add"),
        (lambda g, s, mask: g.where(g.broadcast(mask, s.shape), s * 0.3, -np.inf), "mul select"),
        (lambda g, s, mask: weights(4, 3, 1) + g.apply("tanh", s * 0.1) * 10, "mul tanh mul add"),
        (lambda g, s, mask: g.where(s < 0, s * 0.2, s), "lt mul select"),
        (lambda g, s, mask: s + g.full(s.shape, 0, s.dtype), ""),
    ],
)
def test_any_elementwise_work_on_the_scores(adjust, expected):
    def function(g, q, k, v, mask):
        return softmax(g, adjust(g, q @ flipped(g, k), mask)) @ v

    graph = optimised(function, QUERIES, KEYS, KEYS, MASK)
    node = only_attention(graph)
    assert steps(node.op.adjust) == expected
    assert node.inputs[:3] == graph.inputs[:3]
    assert {operand.shape for operand in node.inputs[3:]} <= {MASK.shape}


def test_scaled_dot_product_attention_as_torch_exports_it():
    def function(g, q, k, v, mask):
        keys = g.reshape(flipped(g, g.reshape(k, (N * 4, M, 8))), (N, 4, 8, M))
        shares = softmax(g, (q * 0.6) @ (keys * 0.6) + g.where(mask, g.constant(0, q.dtype), -np.inf))
        return g.where(g.apply("isnan", shares), 0, shares) @ v

    graph = optimised(function, QUERIES, KEYS, KEYS, MASK)
    assert steps(graph) == "select Attention"
    assert only_attention(graph).op.zero_nan
    assert steps(only_attention(graph).op.adjust) == "mul add"


def test_a_mask_whose_sizes_have_other_names():
    def function(g, mask, q, past):
        k = g.concat([past, q], 2)
        return softmax(g, q @ flipped(g, k) * 0.3 + mask) @ k

    batch, total, length = Symbol("batch"), Symbol("total"), Symbol("length")
    other_batch = Symbol("other_batch")
    types = tensor(batch, 1, 1, total), tensor(other_batch, 4, 3, 8), tensor(other_batch, 4, length, 8)
    before = build(function, *types)
    after = optimise(before)
    assert steps(only_attention(after).op.adjust) == "mul add"
    inputs = weights(2, 1, 1, 8), weights(2, 4, 3, 8), weights(2, 4, 5, 8)
    np.testing.assert_allclose(run_graph(after, inputs), run_graph(before, inputs), atol=1e-5)


def test_heads_merged_into_the_batch_for_the_products():
    def function(g, q, k, v, mask):
        q, k, v = (g.reshape(x, (N * 4, *x.shape[2:])) for x in (q, k, v))
        scores = g.where(mask, g.reshape(q @ flipped(g, k), (N, 4, 3, M)), -50)
        return g.reshape(softmax(g, g.reshape(scores, (N * 4, 3, M))) @ v, QUERIES.shape)

    assert steps(optimised(function, QUERIES, KEYS, KEYS, MASK)) == "Attention"


def test_a_softmax_in_float32_between_narrow_products():
    def function(g, q, k, v):
        return g.cast(softmax(g, g.widen(q @ flipped(g, k) * 0.25)), q.dtype) @ v

    types = (tensor(*type.shape, dtype=DType.FLOAT16) for type in (QUERIES, KEYS, KEYS))
    assert steps(optimised(function, *types, tolerance=5e-3)) == "Attention"


@pytest.mark.parametrize("key_heads", [1, 2])
def test_repeated_keys_are_shared_instead(key_heads):
    def repeat(g, x):
        return g.reshape(g.broadcast(x[:, :, None], (N, key_heads, 4 // key_heads, M, 8)), KEYS.shape)

    def function(g, q, k, v, mask):
        scores = q @ (flipped(g, repeat(g, k)) * 0.3) + weights(4, 1, 1)
        return softmax(g, g.where(mask, scores, -50)) @ repeat(g, v)

    graph = optimised(function, QUERIES, *[tensor(N, key_heads, M, 8)] * 2, MASK)
    assert set(steps(graph).split()) <= {"Reshape", "Attention"}
    assert [x.tensor.size for x in only_attention(graph).inputs[1:3]] == [N * key_heads * M * 8] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda g, q, k, v: (shares := softmax(g, q @ flipped(g, k)), shares @ v),
        lambda g, q, k, v: (scores := q @ flipped(g, k), softmax(g, scores * 3) @ v),
        lambda g, q, k, v: g.emit(Softmax(2), q @ flipped(g, k)) @ v,
        lambda g, q, k, v: (softmax(g, q @ flipped(g, k)) + 1) @ v,
        lambda g, q, k, v: g.cast(g.cast(softmax(g, q @ flipped(g, k)), DType.FLOAT16), v.dtype) @ v,
        lambda g, q, k, v: softmax(g, g.reshape(k @ flipped(g, q), (N, 4, 3, M))) @ v,
    ],
)
def test_what_is_not_attention_alone(function):
    assert "Attention" not in steps(optimised(function, QUERIES, KEYS, KEYS))


def test_attend_keeps_work_on_outer_values_outside():
    def function(g, q, k, v, mask):
        return attend(g, q, k, v, lambda scores: scores + g.cast(mask[:, 0, 0], q.dtype)[:, None, None])

    graph = build(function, QUERIES, KEYS, KEYS, MASK)
    assert steps(only_attention(graph).op.adjust) == "add"
    plain = build(
        lambda g, q, k, v, mask: softmax(g, q @ flipped(g, k) + g.cast(mask, q.dtype)) @ v,
        *(value.type for value in graph.inputs),
    )
    assert_same_meaning(plain, graph)


def test_attend_uses_primitives_for_work_that_is_not_elementwise():
    graph = build(lambda g, q, k, v: attend(g, q, k, v, lambda s: s[..., ::-1, :]), QUERIES, KEYS, KEYS)
    assert steps(graph) == "Transpose MatMul Slice Softmax MatMul"
