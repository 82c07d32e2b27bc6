"""Whatever has been compiled is found again, and only by a program that it is right for."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import GraphkilnError, vespa
from graphkiln.frontends.onnx import registry
from graphkiln.runtime import processor
from graphkiln.targets import cpu
from tests.onnx_models import assert_same, model, node, parse, random, tensor

X = random(3, 64)
USUAL, BROADCASTING = {"x": X, "z": X}, {"x": X, "z": X[:1]}


def weights(seed=0):
    return random(64, 64, seed=seed)


def layer(seed=0):
    """`BROADCASTING` needs a variant."""
    nodes = [node("Add", "x z", "t"), node("MatMul", "t w", "y")]
    inputs = {"x": tensor(np.float32, ["n", 64]), "z": tensor(np.float32, ["m", 64])}
    return model(nodes, inputs, ["y"], {"w": weights(seed)})


def check_layer(program, seed=0):
    for inputs in USUAL, BROADCASTING:
        assert_same(program.run(inputs)["y"], (inputs["x"] + inputs["z"]) @ weights(seed))


def summed_layer():
    """It has no code until `axes` is seen."""
    nodes = [node("MatMul", "x w", "t"), node("ReduceSum", "t axes", "y", keepdims=0)]
    return model(nodes, {"x": X, "axes": np.array([0])}, ["y"], {"w": weights()})


def check_sums(program, axes):
    for axis in axes:
        assert_same(program.run({"x": X, "axes": [axis]})["y"], (X @ weights()).sum(axis))


def test_a_model_in_memory_is_known_by_its_contents(builds):
    proto = layer()
    for form in proto, proto, bytearray(proto.SerializeToString()):
        check_layer(graphkiln.compile(form))
    assert len(builds) == 2
    proto.graph.initializer[0].raw_data = weights(1).tobytes()
    check_layer(graphkiln.compile(proto), 1)


def test_a_later_process_finds_the_variants_with_no_compiler(tmp_path):
    onnx.save(summed_layer(), tmp_path / "m.onnx")
    check_sums(graphkiln.compile(tmp_path / "m.onnx"), [0, 1])
    script = """
import sys, numpy, graphkiln
program = graphkiln.compile(sys.argv[1])
print([program.run({"x": numpy.ones((3, 64), "f"), "axes": [axis]})["y"].size for axis in (1, 0)])
assert not {"onnx", "llvmlite", "filelock", "graphkiln.ir"} & sys.modules.keys()
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.onnx"]).strip() == b"[3, 64]"


def test_a_variant_belongs_to_one_set_of_external_data(builds, tmp_path):
    for seed in 0, 1, 0:
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(layer(seed), tmp_path / "m.onnx", save_as_external_data=True, location="data")
        check_layer(graphkiln.compile(tmp_path / "m.onnx"), seed)
    assert len(builds) == 4


def test_a_variant_with_an_operator_that_was_replaced_later_is_not_listed(monkeypatch):
    program = graphkiln.compile(layer())
    with monkeypatch.context() as patch:
        patch.setitem(registry.CUSTOM, ("", "MatMul"), lambda g, a, b: a)
        assert_same(program.run(BROADCASTING)["y"], X + X[:1])
    check_layer(graphkiln.compile(layer()))


def test_variants_share_the_packed_weights(tmp_path):
    for _ in "compiled", "from the cache":
        check_layer(program := graphkiln.compile(layer()))
        usual, (variant,) = program._usual.artifact, program._variants
        assert variant.artifact.lender is usual
        assert variant.artifact.weights.size < 1000 < weights().nbytes <= usual.weights.size


@pytest.mark.parametrize("damage", ["list", "deleted lender", "each entry"])
def test_damage_costs_only_a_compilation(cache_folder, damage):
    check_sums(graphkiln.compile(summed_layer()), [0, 1])
    entries = sorted(cache_folder.glob("*.entry"), key=lambda path: path.stat().st_size)
    if damage == "list":
        (listing,) = cache_folder.glob("*.variants")
        listing.write_bytes(b"\xff\0/../" + listing.read_bytes()[9:])
    elif damage == "deleted lender":
        entries[-1].unlink()
    for entry in entries if damage == "each entry" else entries[:1]:
        if damage == "each entry":
            entry.write_bytes(b"\x7f" + entry.read_bytes()[1:])
        check_sums(graphkiln.compile(summed_layer()), [1, 0])


def test_the_stretches_between_fallbacks_are_kept(builds):
    text = """(float[n] x, string[n] s) => (float[n] y) <float k = {%s}> {
        a = Mul(x, k)
        t = Cast<to = 8>(a)
        b = Cast<to = 1>(t)
        y = Add(b, a)
    }"""
    counts = []
    for k in 2, 2, 3:
        program = graphkiln.compile(parse(text % k))
        assert program.fallbacks and program.run({"x": [1.5], "s": [""]})["y"].tolist() == [3 * k]
        counts.append(len(builds))
    assert 0 < counts[0] == counts[1] < counts[2]


def test_an_operator_of_the_user_is_known_by_what_it_builds(builds, monkeypatch):
    def times(factor):
        return lambda g, x: x * factor

    for factor in 2, 2, 3:
        monkeypatch.setitem(registry.CUSTOM, ("", "Neg"), times(factor))
        program = graphkiln.compile(parse("(float[n] x) => (float[n] y) { y = Neg(x) }"))
        assert program.run({"x": [1]})["y"].tolist() == [factor]
    assert len(builds) == 2


def test_a_rank_profile_is_known_by_what_it_computes(builds, tmp_path):
    (tmp_path / "p.profile").write_text(
        "rank-profile p {\n inputs {\n query(q) tensor<float>(x[2])\n }\n"
        " constants {\n w tensor<float>(x[2]): file:w.json\n }\n"
        " first-phase {\n expression: sum(query(q) * constant(w))\n }\n}"
    )
    for last in 2, 2, 5:
        (tmp_path / "w.json").write_text(f'{{"values": [1, {last}]}}')
        assert vespa.load(tmp_path / "p.profile").run({"query(q)": [3, 1]})["first-phase"] == 3 + last
    assert len(builds) == 2


def test_a_saved_program_keeps_the_variants_that_have_run(builds, tmp_path):
    check_layer(program := graphkiln.compile(layer()))
    program.save(tmp_path / "a.kiln")
    graphkiln.load(tmp_path / "a.kiln").save(tmp_path / "b.kiln")
    assert (tmp_path / "a.kiln").read_bytes() == (tmp_path / "b.kiln").read_bytes()
    check_layer(graphkiln.load(tmp_path / "b.kiln", recompile=False))
    check_layer(pickle.loads(pickle.dumps(program)))
    assert len(builds) == 2


def test_a_saved_variant_brings_the_weights_that_it_borrows(tmp_path):
    check_sums(graphkiln.compile(summed_layer()), [0, 1])
    check_sums(program := graphkiln.compile(summed_layer()), [1])
    program.save(tmp_path / "a.kiln")
    check_sums(loaded := graphkiln.load(tmp_path / "a.kiln", recompile=False), [1])
    with pytest.raises(GraphkilnError, match="turned off"):
        loaded.run({"x": X, "axes": [-5]})


def test_a_variant_of_saved_code_asks_no_more_of_the_cpu(tmp_path, monkeypatch):
    plainest, cpus, original = processor.runnable_cpus()[0], [], cpu.build_artifact
    with monkeypatch.context() as patch:
        patch.setattr("graphkiln.runtime.options.best_cpu", lambda: plainest)
        graphkiln.compile(layer()).save(tmp_path / "a.kiln")
    monkeypatch.setattr(cpu, "build_artifact", lambda *x: cpus.append(x[1].chosen_cpu) or original(*x))
    check_layer(graphkiln.load(tmp_path / "a.kiln"))
    assert cpus == [plainest]
