"""State that grows: `with_feedback`, `out=` on the past, and the memory of plain runs."""

import functools
import itertools

import numpy as np
import pytest

import graphkiln
from graphkiln import InputError
from tests.onnx_models import (
    assert_same,
    graph,
    model,
    node,
    node_model,
    onnxruntime_outputs,
    parse,
    random,
    tensor,
)

APPEND = """(float[b, 2, p, 16] past, float[b, 2, n, 16] x, int64[k] at) => (float[] y, float[] present) {
    present = Concat<axis=2>(past, x)
    y = Gather<axis=2>(present, at)
}""".replace("float[]", "float[?, ?, ?, ?]")


@functools.cache
def appender():
    return graphkiln.compile(parse(APPEND).SerializeToString())


def rows(count, seed=0, batch=2):
    return random(batch, 2, count, 16, seed=seed)


def feed(x, at=0, **more):
    return {"x": x, "at": np.array([at]), **more}


def test_a_stream_appends_in_place_and_moves_when_it_is_full():
    step, whole = appender().with_feedback({"past": "present"}), rows(8300)
    ends = [3, 4, 5, 5, 8299, 8300]
    results = [step(feed(whole[:, :, :3], past=whole[:, :, :0]))]
    results += [step(feed(whole[:, :, a:b], 1)) for a, b in itertools.pairwise(ends)]
    for end, result in zip(ends, results, strict=True):
        assert np.array_equal(result["present"], whole[:, :, :end])
    assert np.array_equal(results[-1]["y"], whole[:, :, 1:2])
    shares = [np.may_share_memory(results[0]["present"], result["present"]) for result in results]
    assert shares == [True] * 4 + [False] * 2


def test_earlier_results_survive_a_reset_and_a_return_to_an_earlier_state():
    step = appender().with_feedback({"past": "present"})
    first = step(feed(rows(2), past=rows(1)))["present"]
    second = step(feed(rows(1, 1)))["present"]
    kept = second.copy()
    other = step(feed(rows(1, 2), past=first))["present"]
    shorter = step(feed(rows(2, 3), past=other[:, :, :1]))["present"]
    step(feed(rows(5, 4, 1), past=rows(0, 0, 1)))
    assert np.array_equal(second, kept)
    assert np.array_equal(other, np.concatenate([first, rows(1, 2)], 2))
    assert np.array_equal(shorter, np.concatenate([rows(1), rows(2, 3)], 2))


def test_only_the_latest_result_can_be_edited():
    step = appender().with_feedback({"past": "present"})
    first = step(feed(rows(2), past=rows(0)))["present"]
    first[...] = 7
    assert (step(feed(rows(1)))["y"] == 7).all()
    assert not first.flags.writeable


@pytest.mark.parametrize(
    "wrong", [feed(rows(2), 99), feed(rows(2), 99, past=rows(4)), feed(rows(1, 0, 3)), {}]
)
def test_a_failed_step_leaves_the_state(wrong):
    step = appender().with_feedback({"past": "present"})
    first = step(feed(rows(3), past=rows(0)))["present"]
    with pytest.raises(InputError):
        step(wrong)
    second = step(feed(rows(1, 1)))["present"]
    assert np.array_equal(second, np.concatenate([rows(3), rows(1, 1)], 2))
    assert np.may_share_memory(first, second)


def test_streams_of_a_saved_program_run_side_by_side(tmp_path):
    appender().save(tmp_path / "a.kiln")
    program, start = graphkiln.load(tmp_path / "a.kiln", recompile=False), rows(2)
    steps = [program.with_feedback({"past": "present"}) for _ in range(2)]
    firsts = [step(feed(rows(1, seed), past=start))["present"] for seed, step in enumerate(steps)]
    for seed, step in enumerate(steps):
        present = step(feed(rows(1, 5).tolist()))["present"]
        assert np.array_equal(present, np.concatenate([start, rows(1, seed), rows(1, 5)], 2))
        assert np.may_share_memory(present, firsts[seed])


def test_short_rows_grow_too():
    text = "(int64[b, p] past, int64[b, n] x) => (int64[b, t] y) { y = Concat<axis=1>(past, x) }"
    step = graphkiln.compile(parse(text)).with_feedback({"past": "y"})
    results = [step({"past": [[0], [0]], "x": [[1], [-1]]})] + [
        step({"x": [[n], [-n]]}) for n in range(2, 40)
    ]
    for count, result in enumerate(results, 2):
        assert result["y"].tolist() == [list(range(count)), list(range(0, -count, -1))]


def test_a_past_that_is_cut_is_copied():
    text = """(float[p, 16] past, float[n, 16] x, int64[1] end) => (float[t, 16] y) <int64[1] zero = {0}> {
        kept = Slice(past, zero, end)
        y = Concat<axis=0>(kept, x)
    }"""
    step, x = graphkiln.compile(parse(text)).with_feedback({"past": "y"}), random(3, 16)
    first = step({"past": x, "x": x, "end": [3]})["y"]
    assert np.array_equal(step({"x": -x, "end": [1]})["y"], np.concatenate([x[:1], -x]))
    assert np.array_equal(first, np.concatenate([x, x]))


def test_a_plain_run_reuses_the_memory_of_dropped_outputs_only():
    past, program = rows(500), appender()
    held = program.run(feed(rows(1), past=past))["present"][0]
    dropped = program.run(feed(rows(1, 1), past=-past))["present"].ctypes.data
    again = program.run(feed(rows(2), past=past))["present"]
    assert again.ctypes.data == dropped
    assert again.flags.carray
    assert np.array_equal(again, np.concatenate([past, rows(2)], 2))
    assert np.array_equal(held[:, :500], past[0])


def merged():
    """As optimum merges the decoders for the first step and for later ones."""
    first = graph([node("Neg", "x", "a"), node("Abs", "x", "b")], {}, ["a", "b"])
    empty = np.zeros((0, 2, 1, 16), np.float32)
    later = [node("Concat", "past x", "c", axis=2), node("Constant", [], "d", value=empty)]
    nodes = [
        node("If", "again", "present fixed", then_branch=graph(later, {}, ["c", "d"]), else_branch=first)
    ]
    inputs = {name: tensor("f", ["b", 2, name, 16]) for name in ("x", "past", "cross")}
    nodes.append(node("Identity", "cross", "seen"))
    return model(nodes, inputs | {"again": tensor(bool, [1])}, ["present", "fixed", "seen"])


@pytest.mark.parametrize("dummy", [0, 1])
def test_a_merged_decoder_grows_inside_its_branch_and_keeps_what_it_leaves_out(target, dummy):
    step = graphkiln.compile(merged(), target).with_feedback({"past": "present", "cross": "fixed"})
    step({"x": rows(3), "past": rows(dummy), "cross": rows(dummy), "again": [False]})
    results = [step({"x": rows(1, seed), "again": [True]}) for seed in range(3)]
    restarted = step({"x": rows(2), "again": [False]})
    assert np.array_equal(restarted["present"], -rows(2))
    assert np.array_equal(
        results[2]["present"], np.concatenate([-rows(3), *(rows(1, n) for n in range(3))], 2)
    )
    assert np.array_equal(results[2]["seen"], abs(rows(3)))
    assert np.may_share_memory(results[0]["present"], results[2]["present"]) == (target == "cpu")


def test_a_state_may_become_empty(target):
    text = """(float[n] queue) => (float[m] rest) <int64[1] a = {1}, int64[1] b = {9}> {
        rest = Slice(queue, a, b)
    }"""
    step = graphkiln.compile(parse(text), target).with_feedback({"queue": "rest"})
    step({"queue": [1.0]})
    assert step.state["queue"].size == 0


def grouped_model():
    inputs = {
        "q": tensor("f", ["b", "n", 64]),
        "k": tensor("f", ["b", "n", 32]),
        "v": tensor("f", ["b", "n", 32]),
    }
    inputs |= {name: tensor("f", ["b", 2, "p", 16]) for name in ("keys", "values")}
    inputs |= {"last": tensor(np.int32, ["b"]), "total": tensor(np.int32, [])}
    outputs = ["y", "new_keys", "new_values"]
    call = node(
        "GroupQueryAttention", [*inputs], outputs, domain="com.microsoft", num_heads=4, kv_num_heads=2
    )
    return model([call], inputs, outputs)


@functools.cache
def grouped(target):
    return graphkiln.compile(grouped_model(), target)


def token(lengths, seed=0):
    parts = {
        name: random(2, 1, width, seed=seed + ord(name))
        for name, width in zip("qkv", (64, 32, 32), strict=True)
    }
    return parts | {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}


@pytest.mark.parametrize(
    ("capacity", "lengths", "in_place"), [(3, [3, 3], True), (3, [3, 2], False), (9, [3, 3], False)]
)
def test_grouped_attention_streams(capacity, lengths, in_place):
    feedback, results = {"keys": "new_keys", "values": "new_values"}, {}
    for target in "cpu", "ref":
        step, start = (
            grouped(target).with_feedback(feedback),
            {"keys": rows(capacity), "values": rows(capacity, 1)},
        )
        results[target] = [
            step(token(np.add(lengths, n), n) | (start if n == 1 else {})) for n in range(1, 5)
        ]
    for have, want in zip(*results.values(), strict=True):
        assert_same(list(have.values()), list(want.values()))
    assert np.may_share_memory(results["cpu"][0]["new_keys"], results["cpu"][3]["new_keys"]) == in_place


@pytest.mark.parametrize("names", [["keys", "values"], ["keys"]])
def test_out_may_be_the_past(names):
    cache = {"keys": rows(9), "values": rows(9, 1)}
    expected = grouped("ref").run(token([4, 2]) | cache)
    results = grouped("cpu").run(token([4, 2]) | cache, out={f"new_{name}": cache[name] for name in names})
    assert_same(results["y"], expected["y"])
    assert results["new_keys"] is cache["keys"]
    for sequence, length in enumerate([4, 2]):
        assert_same(cache["keys"][sequence, :, :length], expected["new_keys"][sequence, :, :length])
    assert np.array_equal(cache["keys"][:, :, 4:], rows(9)[:, :, 4:]) == (len(names) == 2)


def test_a_past_without_room_is_refused_as_out():
    cache = {"keys": rows(3), "values": rows(3, 1)}
    with pytest.raises(InputError, match=r"shape \[2, 2, 3, 16\] for 'new_keys', which is \[2, 2, 4, 16\]"):
        grouped("cpu").run(token([4, 4]) | cache, out={f"new_{name}": x for name, x in cache.items()})
    assert np.array_equal(cache["keys"], rows(3))


def test_feedback_may_be_pairs_and_anything_else_is_refused():
    program = graphkiln.compile(model([node("Neg", "x", "y")], {"x": tensor("f", [1])}, ["y"]))
    step = program.with_feedback([("x", "y")])
    assert [step(given)["y"][0] for given in ({"x": np.float32([2])}, {})] == [-2, 2]
    with pytest.raises(InputError, match="not a list"):
        step([np.float32([2])])
    with pytest.raises(InputError, match="feedback maps inputs to outputs"):
        program.with_feedback(["x"])


@pytest.mark.parametrize(
    ("operator", "attributes", "in_place"),
    [
        ("GroupQueryAttention", {"kv_num_heads": 2}, True),
        (
            "GroupQueryAttention",
            {"kv_num_heads": 2, "local_window_size": 3, "sliding_window_cache": 1},
            False,
        ),
        ("MultiHeadAttention", {}, True),
    ],
)
@pytest.mark.parametrize("target", ["cpu", "ref"])
def test_out_may_be_a_past_of_fixed_size(target, operator, attributes, in_place):
    new, pasts = [random(2, 1, 32, seed=n) for n in range(3)], [rows(9), rows(9, 1)]
    rest = [*pasts, np.int32([4, 4]), np.int32(5)] if attributes else [None] * 3 + [*pasts, np.int32([4])]
    proto, feeds = node_model(
        operator, new + rest, outputs=3, domain="com.microsoft", num_heads=2, **attributes
    )
    expected, program = onnxruntime_outputs(proto, feeds), graphkiln.compile(proto, target)
    if not attributes:  # only then are the unused rows defined
        assert_same(list(program.run(feeds).values()), expected)
    results = program.run(feeds, out={"y1": pasts[0], "y2": pasts[1]})
    assert_same(
        [results["y0"], *(x[:, :, :5] for x in pasts)], [expected[0], *(x[:, :, :5] for x in expected[1:])]
    )
    if in_place and target == "cpu":
        assert np.array_equal(pasts[0][:, :, 5:], rows(9)[:, :, 5:])
        with pytest.raises(InputError, match="overlaps input"):
            program.run(feeds, out={"y1": pasts[1], "y2": pasts[0]})


def test_a_variant_that_another_caller_needed_does_not_stop_the_appending():
    text = """(float[p, 16] past, float[n, 16] a, float[m, 16] b) => (float[?, 16] present) {
        new = Add(a, b)
        present = Concat<axis=0>(past, new)
    }"""
    program = graphkiln.compile(parse(text))
    for count in 1, 2:
        step, new = program.with_feedback({"past": "present"}), {"a": random(2, 16), "b": random(count, 16)}
        results = [step(new | start)["present"] for start in ({"past": random(1, 16)}, {}, {}, {})]
        assert_same(results[3], np.concatenate([random(1, 16), *[new["a"] + new["b"]] * 4]))
        assert np.may_share_memory(*results[2:])
