"""One compilation serves every size."""

import numpy as np
import pytest

import graphkiln
from graphkiln.targets import cpu as cpu_target
from tests.onnx_models import assert_same, const, model, node, node_model, parse, random, tensor


@pytest.fixture
def compilations(monkeypatch):
    """The machine code of each program that LLVM is given."""
    objects, original = [], cpu_target.build_artifact

    def build(*given):
        objects.append((artifact := original(*given)).program.code)
        return artifact

    monkeypatch.setattr(cpu_target, "build_artifact", build)
    return objects


def decoder_step():
    nodes = [
        *(node("MatMul", f"x w{name}", name) for name in "qkv"),
        node("Concat", "past_k k", "keys", axis=1),
        node("Concat", "past_v v", "values", axis=1),
        node("Transpose", "keys", "turned", perm=[0, 2, 1]),
        node("MatMul", "q turned", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights values", "y"),
    ]
    cache = tensor(np.float32, ["batch", "past", 16])
    inputs = {"x": tensor(np.float32, ["batch", "new", 16]), "past_k": cache, "past_v": cache}
    inputs["mask"] = tensor(np.float32, ["batch", 1, "total"])
    weights = {f"w{name}": random(16, 16, seed=seed) / 4 for seed, name in enumerate("qkv")}
    return model(nodes, inputs, ["y", "keys", "values"], weights)


def test_200_decoder_steps_with_a_growing_cache_generate_no_new_code(compilations):
    program, reference = (graphkiln.compile(decoder_step(), target) for target in ("cpu", "ref"))
    keys = values = np.zeros((2, 0, 16), np.float32)
    for step in range(200):
        feeds = {
            "x": random(2, 1, 16, seed=step),
            "past_k": keys,
            "past_v": values,
            "mask": random(2, 1, step + 1),
        }
        y, keys, values = program.run(feeds).values()
        assert_same(y, reference.run(feeds)["y"])
    assert keys.shape == (2, 200, 16)
    assert len(compilations) == 1
    assert program.fallbacks == []


def test_a_gru_has_code_of_the_same_size_for_10_steps_as_for_10000(compilations):
    weights = [const(random(1, 48, 8) / 3), const(random(1, 48, 16) / 4)]
    proto, _ = node_model("GRU", [random(10, 1, 8), *weights], dynamic=True, hidden_size=16)
    for steps in (10, 10_000):
        x = random(steps, 1, 8)
        results = [
            graphkiln.compile(proto, target, shapes={"x0": x.shape}).run({"x0": x})
            for target in ("cpu", "ref")
        ]
        assert_same(results[0]["y0"], results[1]["y0"])
    short, long = map(len, compilations)
    assert long == pytest.approx(short, rel=0.02)  # a larger constant takes more bytes

    program = graphkiln.compile(proto)
    for steps in (10, 10_000):
        assert program.run({"x0": random(steps, 1, 8)})["y0"].shape == (steps, 1, 1, 16)
    assert len(compilations) == 3


def test_an_axis_that_turns_out_to_broadcast_gets_one_variant(compilations, caplog):
    declared = {name: tensor(np.float32, [f"{name}_rows", 4]) for name in "ab"}
    program = graphkiln.compile(model([node("Add", "a b", "y")], declared, ["y"]))
    with caplog.at_level("INFO", "graphkiln"):
        for rows in [(3, 3), (5, 1), (1, 1), (9, 1), (2, 2)]:
            a, b = (random(count, 4) for count in rows)
            assert_same(program.run({"a": a, "b": b})["y"], a + b)
        with pytest.raises(graphkiln.GraphkilnError, match="3 and 2 do not broadcast"):
            program.run({"a": random(3, 4), "b": random(2, 4)})
    assert len(compilations) == 2
    assert len(caplog.records) == 1


def test_a_native_stretch_knows_a_size_that_only_its_inputs_have():
    text = """(float[n] x) => (string[n] words, float[1] total) {
        words = Cast<to = 8>(x)
        total = ReduceSum(x)
    }"""
    assert graphkiln.compile(parse(text)).run({"x": [1, 2, 3]})["total"] == 6
