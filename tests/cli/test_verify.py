from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.diagnostics import datasets
from graphkiln.diagnostics.comparison import Tolerance
from graphkiln.passes import quantisation
from tests.onnx_models import const, model, node, node_model, random, tensor


@pytest.fixture(params=["ref", "onnxruntime"])
def engine(request):
    if request.param != "ref":
        pytest.importorskip(request.param)
    return request.param


def test_a_right_model_passes(kiln, engine):
    assert kiln(f"verify m.onnx --against {engine}").endswith(f"cpu agrees with {engine}.\n")


def test_a_model_that_allows_rounding_to_bytes_is_judged_by_that(kiln):
    weights = np.random.default_rng(0).integers(256, size=(64, 4, 16)).astype(np.uint8)
    attributes = {"K": 128, "N": 64, "block_size": 32, "accuracy_level": 4}
    operands = [random(5, 128), const(weights), const(random(256))]
    onnx.save(node_model("MatMulNBits", operands, domain="com.microsoft", **attributes)[0], "bytes.onnx")
    assert kiln("verify bytes.onnx").endswith("cpu agrees with ref.\n")


def test_rms_tol_decides(kiln, planted):
    assert "RMS error" in kiln("verify m.onnx --rms-tol 0.01", status=1)
    kiln("verify m.onnx --rms-tol 0.9")
    kiln("verify m.onnx --rms-tol 0.9 --atol 0.01", status=1)


def test_the_rms_error_is_a_share_of_the_largest_magnitude():
    want = np.float32([10, 0, 0, 0, np.inf])

    def problem(rms, *have):
        return Tolerance(rms=rms).compare({"y": np.float32(have)}, {"y": want})["y"][1]

    assert not problem(0.11, 10, 2, 0, 0, np.inf)
    assert "is 0.1, over 0.09" in problem(0.09, 10, 2, 0, 0, np.inf)
    assert "1 of 5 differ" in problem(1, 10, 0, 0, 0, np.nan)


def test_a_wrong_rewrite_is_found_and_shrunk(kiln, planted, engine):
    report = kiln(f"verify m.onnx --against {engine} --bisect --reduce small --json", status=1)
    assert report["node"] == "Tanh 'squash'"
    assert report["rewrite"]["rule"] == "forget_tanh_of_a_product"
    onnx.checker.check_model(small := onnx.load("small/model.onnx"))
    assert [node.op_type for node in small.graph.node] == ["MatMul", "Tanh"]
    assert "diverges is Tanh 'squash'" in kiln(
        "verify small/model.onnx --against small/test_data_set_0", status=1
    )
    kiln("verify small/model.onnx --against small/test_data_set_0 --ref")


def test_a_wrong_rewrite_of_quantised_layers_is_found(kiln, monkeypatch, tmp_path):
    """These rules are the cpu target's own, and come after the portable ones."""
    rule = quantisation.multiply_integers
    right = rule.function

    def multiply_integers(g, node):
        return None if (product := right(g, node)) is None else product + product

    monkeypatch.setitem(vars(rule), "function", multiply_integers)
    report = kiln("verify m.onnx --quantize int8 --bisect --json", status=1)
    assert (report["node"], report["rewrite"]["rule"]) == ("MatMul 'dense'", "multiply_integers")
    assert "Dequantize" in kiln("inspect m.onnx --quantize int8 --stage optimised")
    assert "MatMul(dtype=int32" in kiln("inspect m.onnx --quantize int8 --stage quantised")


def test_a_recurrence_that_only_the_peer_rounds(kiln):
    pytest.importorskip("onnxruntime")
    inputs = ["x", "w", "r", "", "", "", "", "", "s", "z", "s", "r_zero"]
    layer = node("DynamicQuantizeLSTM", inputs, "y", domain="com.microsoft", hidden_size=8)
    codes = (random(1, 8, 32) * 20).astype(np.int8)
    constants = {"w": codes, "r": codes, "s": np.float32([0.02]), "z": np.int8([0]), "r_zero": np.int8([0])}
    onnx.save(model([layer], {"x": tensor("f", [6, 1, 8])}, ["y"], constants), "lstm.onnx")
    line = "verify lstm.onnx --ref --against onnxruntime"
    assert "ref agrees with onnxruntime.\nNo node is wrong" in kiln(line)
    report = kiln(f"{line} --atol 1e-6 --json", status=1)
    assert (report["agrees"], list(report["roundings"])) == (False, ["DynamicQuantizeLSTM 'y'"])
    assert "same answers" in kiln("perf lstm.onnx --ref --against onnxruntime -n 1")


def test_tolerances_can_be_loosened(kiln, planted):
    kiln("verify m.onnx --atol 100")
    kiln("verify m.onnx --atol 0 --rtol 100")


def test_wrong_expectations_blame_no_node(kiln):
    inputs = {"ids": np.array([[3, 4]])}
    datasets.write(Path("data"), inputs, {"y": graphkiln.compile("m.onnx").run(inputs)["y"] + 1})
    assert kiln("verify m.onnx --against data --json", status=1)["node"] is None


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        (np.array([np.nan, np.inf, 1]), np.array([np.nan, np.inf, 1.0001]), True),
        (np.array([np.nan]), np.array([1.0]), False),
        (np.array(1.0), np.array(np.inf), False),
        (np.array([10**6]), np.array([10**6 + 1]), False),
        (np.zeros(2, "f"), np.zeros(2), False),
        (np.zeros((0, 2)), np.zeros((0, 2)), True),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([{"a": 0.5}], [{"a": 0.50001}], True),
        ([np.zeros(1)], [], False),
        (None, None, True),
    ],
)
def test_comparison(actual, expected, agrees):
    assert (not Tolerance().problems({"y": actual}, {"y": expected})) == agrees


def test_fast_precision_is_judged_by_its_own_tolerance(kiln):
    onnx.save(node_model("MatMul", [random(7, 256), const(random(256, 128))])[0], "layer.onnx")
    assert kiln("verify layer.onnx --precision fast").endswith("cpu agrees with ref.\n")
    assert "full, fast" in kiln("verify layer.onnx --precision half", status=1)
