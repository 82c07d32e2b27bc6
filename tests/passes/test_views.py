import itertools
import random

import numpy as np
import pytest

from graphkiln.errors import InputError
from graphkiln.ir import DType, dims, run_graph
from graphkiln.ops import Broadcast, Gather
from graphkiln.passes import optimise
from tests.passes.harness import M, N, assert_becomes, assert_stays, build, optimised, steps, tensor


def test_reshapes_merge():
    assert_becomes(
        lambda g, x: g.reshape(g.flatten(x), (N, 2, 3)), lambda g, x: g.reshape(x, (N, 2, 3)), tensor(N, 6)
    )


def test_slices_merge():
    assert_becomes(lambda g, x: x[:, 1::2][:, ::-2], lambda g, x: x[:, 9::-4], tensor(N, 10))


def test_moving_an_axis_of_size_one_is_a_reshape():
    assert steps(optimised(lambda g, x: g.transpose(x, [1, 0, 2]), tensor(N, 1, 3))) == "Reshape"


def test_a_transpose_of_merged_batch_axes_is_a_plain_transpose():
    def function(g, x):
        return g.reshape(g.transpose(g.reshape(x, (N * 2, M, 3)), [0, 2, 1]), (N, 2, 3, M))

    assert_becomes(function, lambda g, x: g.transpose(x, [0, 1, 3, 2]), tensor(N, 2, M, 3))


def test_a_mask_is_computed_before_it_is_broadcast():
    def function(g, x, mask):
        wide = g.transpose(g.broadcast(mask, (M, N, M)), [1, 0, 2])
        return x + (1 - g.cast(wide, x.dtype)) * -100

    graph = optimised(function, tensor(N, M, M), tensor(N, M, dtype=DType.BOOL))
    assert steps(graph) == "Reshape Cast sub mul add"
    assert {node.output.shape for node in graph.nodes[:-1]} == {(N, 1, M), (1, 1, 1)}


def test_a_broadcast_that_only_a_run_can_explain_stays():
    graph = build(lambda g, x, y: -g.emit(Broadcast((M,)), x) + y, tensor(N), tensor(M))
    assert steps(optimise(graph)) == "Broadcast neg add"


def _random_step(g, x, choose):
    axis = choose.randrange(x.rank)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    half = dims.exact_quotient(size, 2)
    return choose.choice([
        lambda: g.transpose(x, choose.sample(range(x.rank), x.rank)),
        lambda: g.reshape(x, (*before, dims.product(x.shape[axis : axis + 2]), *after[1:])),
        lambda: g.reshape(x, (*before, *((1, size) if half is None else (2, half)), *after)),
        lambda: g.broadcast(g.unsqueeze(x, [axis]), (*before, 2, size, *after)),
        lambda: g.slice(x, axis, choose.choice([None, 1, -2]), None, choose.choice([1, 2, -1])),
        lambda: g.concat([x, -x], axis),
        lambda: g.gather(x, axis, g.iota(size)[:: choose.choice([1, 2, -1])]),
        lambda: g.stack([x, -x], axis),
        lambda: x + x,
    ])()  # fmt: skip


@pytest.mark.parametrize("seed", range(8))
def test_random_chains_of_views_keep_their_meaning(seed):
    choose = random.Random(seed)

    def function(g, x):
        for _ in range(6):
            x = _random_step(g, x, choose)
        return x

    for _ in range(30):
        optimised(function, tensor(*choose.choices([N, M, 1, 1, 2, 4, 6], k=3)))


def test_a_slice_of_one_part_skips_the_concat():
    types = tensor(N), tensor(4), tensor(M)
    assert_becomes(lambda g, *parts: g.narrow(g.concat(parts, 0), 0, N, 4), lambda g, a, b, c: b, *types)
    assert_stays(lambda g, *parts: g.narrow(g.concat(parts, 0), 0, 0, 4), *types)


def test_stacked_parts_that_move_side_by_side_are_one_concat():
    def function(g, *parts):
        return g.reshape(g.transpose(g.stack(parts, 1), [0, 2, 1, 3]), (N, M, 8))

    assert_becomes(function, lambda g, *parts: g.concat(parts, 2), tensor(N, M, 4), tensor(N, M, 4))


def test_nested_concats_flatten_only_along_one_axis():
    types = tensor(2, 2), tensor(2, 2)
    assert_becomes(
        lambda g, a, b: g.concat([g.concat([a, b], 0), a], 0), lambda g, a, b: g.concat([a, b, a], 0), *types
    )
    assert_stays(lambda g, a, b: g.concat([g.concat([a, b], 0), g.concat([b, a], 0)], 1), *types)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (2, "Slice Reshape"),
        (-1, "Slice Reshape"),
        ([1, 3, 5], "Slice"),
        ([-1, -3], "Slice"),
        ([[0, 1], [2, 3]], "Slice Reshape"),
        ([4, 4, 4], "Slice Broadcast"),
        ([-1, 0, 1], "Gather"),
        ([0, 1, 3], "Gather"),
        ([[0, 2], [1, 3]], "Gather"),
    ],
)
def test_gathers_by_even_steps_are_slices(index, expected):
    assert steps(optimised(lambda g, x: g.gather(x, 1, g.constant(index)), tensor(N, 6))) == expected


def test_a_gather_of_every_position_disappears():
    def by_two(g, x):
        return g.gather(x, 0, g.iota(N)[:, None], g.iota(M)[None])

    def by_one(g, x):
        return g.gather(g.flatten(x), 0, g.iota(N)[:, None] * M + g.iota(M))

    def crossed(g, x):
        return g.gather(x, 0, g.iota(N)[None], g.iota(M)[:, None])

    assert steps(optimised(by_two, tensor(N, M))) == ""
    assert "Gather" not in steps(optimised(by_one, tensor(N, M)))
    assert steps(optimised(crossed, tensor(N, M))).endswith("Gather")


def test_a_gather_that_became_a_slice_still_checks_its_range():
    graph = optimise(build(lambda g, x, y: g.gather(x, 0, g.iota(M) + 2), tensor(N), tensor(M)))
    assert not any(isinstance(node.op, Gather) for node in graph.nodes)
    assert run_graph(graph, [np.zeros(1, "f"), np.zeros(0, "f")])[0].shape == (0,)
    with pytest.raises(InputError, match="index 4 is out of range for an axis of size 4"):
        run_graph(graph, [np.zeros(4, "f"), np.zeros(3, "f")])


def test_an_index_that_is_always_out_of_range_is_left_for_the_run():
    assert steps(optimise(build(lambda g, x: g.gather(x, 0, g.constant(7)), tensor(3)))) == "Gather"


def test_masks_that_positions_decide_disappear():
    assert_becomes(lambda g, x: g.where(g.iota(N) >= 0, x, -np.inf), lambda g, x: x, tensor(N))
    assert_becomes(lambda g, x: g.where(g.iota(N) > N - 1, -np.inf, x), lambda g, x: x, tensor(N))
    assert_stays(lambda g, x: g.where(g.iota(N) > 0, x, -np.inf), tensor(N))


_TYPES = ["BOOL", "INT8", "UINT8", "INT32", "INT64", "UINT64", "FLOAT16", "BFLOAT16", "FLOAT32", "FLOAT64"]


@pytest.mark.parametrize("source", _TYPES)
def test_cast_chains_lose_exactly_what_they_lost_before(source):
    numbers = [0, 1, -1, 0.4, -2.5, 255, 257, 2049, -70000, 2**24 + 1, 2**31 - 1, 1e19, 1e-9, np.inf, np.nan]
    with np.errstate(all="ignore"):
        x = np.array(numbers).astype(DType[source].numpy)
    for middle, last in itertools.product(_TYPES, repeat=2):
        graph = build(
            lambda g, x, middle=middle, last=last: g.cast(g.cast(x, DType[middle]), DType[last]),
            tensor(N, dtype=DType[source]),
        )
        assert run_graph(optimise(graph), [x])[0].tobytes() == run_graph(graph, [x])[0].tobytes()


def test_widening_and_narrowing_again_is_nothing():
    assert_becomes(lambda g, x: g.cast(g.widen(x), x.dtype), lambda g, x: x, tensor(N, dtype=DType.FLOAT16))
