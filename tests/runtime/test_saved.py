import gc
import json
import multiprocessing
import pickle
import struct
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import GraphkilnError, ModelError
from graphkiln.runtime import processor, saved
from tests.onnx_models import assert_same, model, node, parse, random, tensor

WEIGHT, X = random(4, 3), random(5, 4)
ADD = "(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"


def layer():
    nodes = [node("MatMul", "x w", "t"), node("Relu", "t", "y")]
    return model(nodes, {"x": tensor(np.float32, ["n", 4])}, ["y"], {"w": WEIGHT})


def check_layer(program):
    assert_same(program.run({"x": X})["y"], np.maximum(X @ WEIGHT, 0))


@pytest.fixture
def path(tmp_path):
    graphkiln.compile(layer()).save(tmp_path / "layer.kiln")
    return tmp_path / "layer.kiln"


def rewrite_manifest(path, change):
    contents = path.read_bytes()
    magic, version, _, start, _ = struct.unpack("<8sIIQQ", contents[:32])
    manifest = json.loads(contents[start:])
    change(manifest)
    body = contents[32:start] + json.dumps(manifest).encode()
    with saved.replacing(path) as file:
        file.write(
            struct.pack("<8sIIQQ", magic, version, zlib.crc32(body), start, len(body) + 32 - start) + body
        )


def test_loading_gives_the_same_bits_and_imports_no_compiler(path):
    expected = graphkiln.compile(layer()).run({"x": X})["y"].tobytes().hex()
    script = f"""
import sys, graphkiln, numpy
program = graphkiln.load({str(path)!r}, recompile=False)
assert program.run({{"x": numpy.array({X.tolist()}, "f")}})["y"].tobytes().hex() == {expected!r}
assert not {{"onnx", "ml_dtypes", "llvmlite", "logging", "filelock", "graphkiln.ir"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [("build", "0", "another release"), ("system", "plan9", "another system"), ("cpu", "z80", "for z80")],
)
def test_unusable_code_is_recompiled_once_with_a_warning(path, caplog, field, value, reason):
    rewrite_manifest(path, lambda manifest: manifest["code"].update({field: value}))
    with pytest.raises(GraphkilnError, match=reason):
        graphkiln.load(path, recompile=False)
    for _ in range(2):
        check_layer(graphkiln.load(path))
    assert caplog.text.count(reason) == 1


def test_code_for_a_plainer_cpu_is_used_as_it_is(tmp_path):
    graphkiln.compile(layer(), cpu=processor.runnable_cpus()[0]).save(tmp_path / "a.kiln")
    graphkiln.load(tmp_path / "a.kiln", recompile=False).save(tmp_path / "b.kiln")
    assert (tmp_path / "a.kiln").read_bytes() == (tmp_path / "b.kiln").read_bytes()


def test_recompiling_never_looks_at_the_code(path):
    rewrite_manifest(path, lambda manifest: manifest["code"].update(span=[0, 8]))
    check_layer(graphkiln.load(path, recompile=True))


def test_external_data_travels_in_the_file(tmp_path, target):
    onnx.save(layer(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    graphkiln.compile(tmp_path / "m.onnx", target).save(tmp_path / "m.kiln")
    (tmp_path / "m.onnx").unlink()
    (tmp_path / "w.bin").unlink()
    check_layer(graphkiln.load(tmp_path / "m.kiln", recompile=True))


def test_changed_external_data_is_not_saved_beside_old_code(tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    program = graphkiln.compile(tmp_path / "m.onnx")
    (tmp_path / "w.bin").write_bytes(bytes(WEIGHT.nbytes))
    with pytest.raises(ModelError, match=r"w\.bin .* has changed"):
        program.save(tmp_path / "m.kiln")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "w.bin"]


def test_a_text_model_and_numpy_shapes_are_saved(tmp_path):
    onnx.save(layer(), tmp_path / "m.textproto")
    graphkiln.compile(tmp_path / "m.textproto", shapes={"x": (np.int64(5), None)}).save(tmp_path / "m.kiln")
    program = graphkiln.load(tmp_path / "m.kiln", recompile=True)
    assert program.inputs["x"].shape == (5, 4)
    check_layer(program)


def test_a_variant_is_compiled_from_the_saved_source(tmp_path):
    graphkiln.compile(parse(ADD)).save(tmp_path / "add.kiln")
    inputs = {"a": [1, 2], "b": [10]}
    assert graphkiln.load(tmp_path / "add.kiln").run(inputs)["y"].tolist() == [11, 12]
    with pytest.raises(GraphkilnError, match="turned off"):
        graphkiln.load(tmp_path / "add.kiln", recompile=False).run(inputs)


def test_a_program_with_a_fallback_is_saved(tmp_path):
    graphkiln.compile(parse("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }")).save(tmp_path / "s")
    assert graphkiln.load(tmp_path / "s").run({"x": ["a"]})["y"].tolist() == ["aa"]


def test_a_rank_profile_is_saved_with_the_files_that_it_reads(tmp_path):
    (tmp_path / "w.json").write_text('{"values": [1, 2]}')
    (tmp_path / "p.profile").write_text(
        "rank-profile p {\n inputs {\n query(q) tensor<float>(x[2])\n }\n"
        " constants {\n w tensor<float>(x[2]): file:w.json\n }\n"
        " first-phase {\n expression: sum(query(q) * constant(w))\n }\n}"
    )
    graphkiln.vespa.load(tmp_path / "p.profile").save(tmp_path / "p.kiln")
    (tmp_path / "w.json").unlink()
    for recompile in (False, True):
        program = graphkiln.load(tmp_path / "p.kiln", recompile=recompile)
        assert program.run({"query(q)": [3, 4]})["first-phase"] == 11
    rewrite_manifest(
        tmp_path / "p.kiln", lambda manifest: manifest["source"]["files"].update({"../x": [0, 1]})
    )
    with pytest.raises(ModelError, match="leads outside"):
        graphkiln.load(tmp_path / "p.kiln", recompile=True)


@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs a privilege")
def test_a_rank_profile_is_saved_with_the_files_that_it_reaches_by_links(tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    onnx.save(layer(), store / "1", save_as_external_data=True, location="w.bin", size_threshold=0)
    (store / "2").write_text(json.dumps(X.tolist()))
    (tmp_path / "m.onnx").symlink_to(store / "1")
    (tmp_path / "x.json").symlink_to(store / "2")
    (tmp_path / "p.profile").write_text(
        "rank-profile p {\n constants { x tensor<float>(d0[5],d1[4]): file: x.json }\n"
        " onnx-model m { file: m.onnx }\n function y() { expression: onnx(m) }\n}"
    )
    graphkiln.vespa.load(tmp_path / "p.profile", target="ref").save(tmp_path / "p.kiln")
    assert_same(graphkiln.load(tmp_path / "p.kiln").run({})["y"], np.maximum(X @ WEIGHT, 0))


def test_a_small_text_model_may_be_deleted_once_it_is_compiled(tmp_path):
    onnx.save(parse(ADD), tmp_path / "m.textproto")
    program = graphkiln.compile(tmp_path / "m.textproto", "ref")
    (tmp_path / "m.textproto").unlink()
    program.save(tmp_path / "m.kiln")
    for each in program, graphkiln.load(tmp_path / "m.kiln"):
        assert each.run({"a": [1, 2], "b": [10]})["y"].tolist() == [11, 12]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest: manifest["code"].update(span=[0, 100]), "the code is damaged"),
        (lambda manifest: manifest["code"].update(span=[0, 8]), "the code is cut short"),
        (
            lambda manifest: manifest["source"]["files"].update({str(i): [0, 999] for i in range(999)}),
            "damaged",
        ),
        (lambda manifest: manifest.update(code=None) or manifest["source"].update(kind="new"), "newer"),
        (lambda manifest: manifest.update(code=None) or manifest["source"].update(files={}), "is empty"),
    ],
)
def test_a_wrong_manifest_under_a_right_checksum_is_refused(path, change, cause):
    rewrite_manifest(path, change)
    with pytest.raises(ModelError, match=rf"layer\.kiln.*{cause}"):
        graphkiln.load(path)


def test_any_damage_is_refused(path):
    whole = path.read_bytes()
    places = [*range(32), *range(32, len(whole), 199)]
    damaged = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in places]
    for contents in [*damaged, b"", whole[:20], whole[:-1], whole + b"\0", layer().SerializeToString()]:
        path.write_bytes(contents)
        with pytest.raises(ModelError, match=r"layer\.kiln"):
            graphkiln.load(path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saved, "write_entry", fill_the_disk)
    with pytest.raises(GraphkilnError, match="No space"):
        graphkiln.compile(parse(ADD)).save(path)
    assert list(path.parent.iterdir()) == [path]
    check_layer(graphkiln.load(path))


def test_a_loaded_file_may_be_saved_over_and_its_program_goes_on_working(path):
    old = graphkiln.load(path)
    old.save(path)
    same = graphkiln.load(path)
    graphkiln.compile(parse(ADD)).save(path)
    assert graphkiln.load(path).run({"a": [1], "b": [2]})["y"].tolist() == [3]
    check_layer(old)
    check_layer(same)
    del old, same
    gc.collect()
    assert list(path.parent.iterdir()) == [path]


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(ModelError, match=r"cannot read .*absent"):
        graphkiln.load(tmp_path / "absent")
    with pytest.raises(GraphkilnError, match="not a regular file"):
        graphkiln.compile(parse(ADD)).save(tmp_path)
    for wrong in 3, "a\0b":
        with pytest.raises(GraphkilnError, match="not a path"):
            graphkiln.compile(parse(ADD)).save(wrong)


def test_a_pickle_carries_the_code(target, caplog):
    check_layer(pickle.loads(pickle.dumps(graphkiln.compile(layer(), target))))
    assert target != "cpu" or "recompiling" not in caplog.text


def test_a_program_runs_in_another_process():
    program = graphkiln.compile(layer(), threads=2)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.apply(program.run, [{"x": X}])["y"], program.run({"x": X})["y"], 0, 0)
