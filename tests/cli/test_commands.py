import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.cli.migraphx_spellings import translate
from graphkiln.diagnostics.samples import Wishes, suitable_inputs
from graphkiln.runtime.processor import runnable_cpus
from tests.onnx_models import model, node, parse, tensor

STRINGS = "(string[n] s, float[n] x) => (string[n] t, float[n] y) { t = StringConcat(s, s) y = Neg(x) }"


def test_help_imports_nothing_heavy():
    script = (
        "import sys, graphkiln.cli\ntry: graphkiln.cli.main(['perf', '--help'])\nfinally: print(*sys.modules)"
    )
    words = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "--against" in words
    assert not {"numpy", "onnx", "llvmlite", "rich"} & set(words)


def test_run_reads_and_writes_arrays(kiln):
    np.save("ids.npy", ids := np.array([[1, 2]]))
    np.savez("ids.npz", ids=ids)
    expected = graphkiln.compile("m.onnx").run({"ids": ids})["y"]
    for given in ("ids.npy", "ids=ids.npy", "ids.npz"):
        assert kiln(f"run m.onnx -i {given} -o out.npz").startswith(
            f"y  float32[1, 2, 3]  {expected.flat[0]:.5g} "
        )
        assert np.array_equal(np.load("out.npz")["y"], expected)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ("", [1, 32]),
        ("--batch 2 --dim length=5 --ref", [2, 5]),
        ("--shape ids=3,4", [3, 4]),
        ("--input-dim @ids 3 4 --cpu --onnx", [3, 4]),
        ("--shape ids=3,-1 --dim length=4", [3, 4]),
        ("--dyn-input-dim @ids '[{min:1, max:8, optimals:[2]}, {min:5,max:5}]' --batch 2", [2, 5]),
        ("--dyn-input-dim @ids '[3,{min:1,max:64}]' --default-dyn-dim '{min:1,max:4}'", [3, 32]),
        ("--enable-offload-copy --disable-fast-math", [1, 32]),
        ("--dim-param @length 7 --fill1 ids", [1, 7]),
        ("--dim-param @length '{min:6, max:6}' @batch '{min:1, max:4}' --tf --migraphx", [1, 6]),
    ],
)
def test_options_shape_the_generated_inputs(kiln, options, shape):
    assert kiln(f"run {options} m.onnx --json")["y"]["type"] == f"float32{[*shape, 3]}"


def test_generated_inputs_suit_a_decoder():
    program = graphkiln.compile(
        parse("""(int64[batch, sequence] position_ids, float[batch, past] cache, float[batch, total] mask)
                 => (float[batch, total] y) {
            new = Cast<to=1>(position_ids) both = Concat<axis=1>(cache, new) y = Mul(both, mask) }"""),
        "ref",
    )
    inputs = suitable_inputs(program, {}, Wishes({"sequence": 3}, 1, {}, 0))
    assert inputs["position_ids"].tolist() == [[0, 1, 2]]
    assert inputs["mask"].tolist() == [[1] * 35]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("run m.onnx --input-dim @ids", "needs sizes"),
        ("run m.onnx --dyn-input-dim @ids '[{min:1}]'", "takes axes such as"),
        ("run m.onnx --dyn-input-dim ids", "takes @NAME"),
        ("run a.mxr", "MIGraphX's own format"),
        ("run hf://owner", "hf://owner/repo/file.onnx"),
        ("run m.onnx -i absent.npy", "absent.npy"),
        ("run m.onnx -i m.onnx", "not a .npy"),
        ("run m.onnx --dim width=3", "no axis 'width'"),
        ("run m.onnx --fill0 x", "no input 'x'"),
        ("run m.onnx --batch 9999999999", "over the limit"),
        ("run m.onnx --shape ids=a", "a shape is"),
        ("run m.onnx --threads 0", "threads"),
        ("run m.onnx -o absent/out.npz", "absent/out.npz"),
        ("compile m.onnx -o m.onnx", "the model itself"),
        ("run m.onnx -o ./m.onnx", "the model itself"),
        ("inspect m.onnx -o m.onnx", "the model itself"),
        ("perf m.onnx --trace m.onnx", "the model itself"),
        ("quantize m.onnx float16 -o m.onnx", "the model itself"),
        ("run m.onnx --calibration .", "goes with --quantize"),
        ("run m.kiln --quantize int8", "needs an ONNX model"),
        ("compile m.onnx --emit c-library -o sem", "sem_destroy belongs to C"),
        ("compile m.onnx --cpu x86-99", "unknown CPU"),
        ("compile m.onnx --cpu armv8-a --precision half", "unknown precision"),
        ("compile m.onnx --emit c-library --precision half", "unknown precision"),
        ("generate . \udcff", "not valid text"),
        ("compile m.onnx --cpu skylake", "unknown CPU"),
        ("inspect m.onnx --stage raw", "unknown stage"),
        ("inspect m.onnx --draw m.gif", ".dot, .svg or .png"),
        ("verify m.onnx --against tvm", "--against takes"),
        ("verify m.onnx --against .", "test_data_set"),
        ("perf m.onnx --against tvm", "unknown engine"),
    ],
)
def test_an_error_is_one_line(kiln, line, cause):
    (message,) = kiln(line, status=1).splitlines()
    assert message.startswith("error: ")
    assert cause in message


@pytest.mark.parametrize(
    ("module", "line", "requirement"),
    [
        ("huggingface_hub", "run hf://a/b/c.onnx", "graphkiln[hub]"),
        ("openvino", "perf m.onnx --against openvino", "openvino"),
    ],
)
def test_a_missing_package_says_what_to_install(kiln, monkeypatch, module, line, requirement):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '{requirement}'" in kiln(line, status=1)


def test_a_hub_address_fetches_the_model_and_its_data(kiln, monkeypatch):
    def download(repository, revision, allow_patterns):
        assert (repository, revision, allow_patterns) == ("a/b", "v1", ["m.onnx", "m.onnx[._]data*"])
        return "."

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(snapshot_download=download))
    assert kiln("run hf://a/b@v1/m.onnx") == kiln("run m.onnx")


def test_the_drivers_list_of_operators(kiln):
    assert {"Conv", "GRU"} <= set(kiln("onnx --list").splitlines())


def test_without_fast_math_there_is_no_winograd():
    assert translate(["perf", "m.onnx", "--disable-fast-math"]) == ["perf", "m.onnx", "--no-winograd"]


def test_a_tensorflow_model_is_not_taken_for_an_options_value(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("saved").mkdir()
    Path("saved/saved_model.pb").touch()
    assert translate(["run", "--cpu", "saved"]) == ["run", "--target", "cpu", "saved"]
    assert translate(["run", "--fill0", "x", "saved"]) == ["run", "--fill0", "x", "saved"]


def test_inspect_describes_a_model(kiln):
    report = kiln("inspect m.onnx --json")
    assert (report["inputs"], report["outputs"]) == (
        {"ids": "int64[batch, length]"},
        {"y": "float32[batch, length, 3]"},
    )
    assert (report["opsets"], report["operators"]["MatMul"], report["interpreted"]) == (
        {"ai.onnx": 21},
        1,
        [],
    )
    assert "ids  int64[batch, length]" in kiln("params m.onnx")


def test_inspect_lists_what_is_not_compiled(kiln):
    onnx.save(parse(STRINGS), "s.onnx")
    assert kiln("inspect s.onnx --json")["interpreted"] == ["StringConcat"]
    assert "Map(neg(" in kiln("inspect s.onnx --stage schedule")
    assert "StringConcat" in kiln("compile s.onnx --emit c-library", status=1)
    onnx.save(model([node("Warp", "x", "y", domain="acme")], {"x": tensor("f", [2])}, ["y"]), "u.onnx")
    report = kiln("inspect u.onnx --json")
    assert "acme.Warp" in report["unsupported"]
    assert report["inputs"] == {"x": "float32[2]"}


@pytest.mark.parametrize(
    ("options", "sign"),
    [
        *((f"--stage {stage}", "# MatMul 'dense'") for stage in ("imported", "sweep-1", "expanded")),
        ("--stage schedule", "then neg(tanh(result))"),
        ("--stage llvm", "@plan("),
        ("--stage assembly --cpu x86-64-v4", "vfmadd"),
    ],
)
def test_inspect_prints_a_stage(kiln, options, sign):
    assert sign in kiln(f"inspect m.onnx {options}")


def test_a_drawing_boxes_the_nodes_of_a_kernel(kiln):
    kiln("inspect m.onnx --draw m.dot")
    assert 'label="Product"; node1 node2 node5 }' in Path("m.dot").read_text()


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_any_name(kiln):
    onnx.save(model([node("Neg", ['a"\\'], "y")], {'a"\\': tensor("f", [2])}, ["y"]), "q.onnx")
    kiln("inspect q.onnx --draw q.svg")
    assert "a&quot;\\<" in Path("q.svg").read_text()


def test_a_compiled_file_runs_as_the_model_does(kiln):
    assert list(kiln("compile m.onnx --json")["files"]) == ["m.kiln"]
    assert kiln("run m.kiln --no-recompile --json") == kiln("run m.onnx --json")
    assert "ready to run" in kiln("inspect m.kiln")
    assert kiln("verify m.kiln --json")["agrees"]


def test_a_file_for_another_cpu_is_recompiled(kiln, caplog):
    other = "x86-64-v3" if "armv8-a" in runnable_cpus() else "armv8.2-a-dotprod"
    kiln(f"compile m.onnx --cpu {other}")
    assert other in kiln("run m.kiln --no-recompile", status=1)
    assert kiln("run m.kiln --json") == kiln("run m.onnx --json")
    assert f"compiled for {other}" in caplog.text


def test_perf_lists_kernels_and_writes_a_trace(kiln):
    report = kiln("perf m.onnx -n 7 --trace t.json --json")
    assert report["engines"]["graphkiln"]["runs"] == 7
    assert any("MatMul 'dense'" in kernel["nodes"] for kernel in report["kernels"])
    assert len(json.loads(Path("t.json").read_text())["traceEvents"]) == len(report["kernels"])
    assert "MatMul 'dense'" in kiln("perf m.onnx -n 1")
    assert "kernel" not in kiln("time m.onnx -n 1")


def test_perf_races_a_peer(kiln):
    pytest.importorskip("onnxruntime")
    assert "same answers" in kiln("time m.onnx -n 2 --against onnxruntime")


def test_clearing_the_cache_leaves_other_files(kiln, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path))
    kiln("run m.onnx")
    assert kiln("cache show --json")["programs"] == 1
    kiln("cache clear")
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


def test_a_usage_error_is_one_line_too(kiln):
    assert kiln("run m.onnx --wat", status=2).count("\n") == 1
    assert "Commands:" in kiln("")


def test_the_version(kiln):
    assert kiln("--version") == f"graphkiln {version('graphkiln')}\n"
