"""`graphkiln.quantize`, its command, and MIGraphX's spellings of both."""

import json

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import GraphkilnError, InputError, ModelError
from graphkiln.cli import main
from graphkiln.compat import migraphx
from graphkiln.quantizer import protos
from tests.onnx_models import (
    graph,
    model,
    node,
    onnxruntime_outputs,
    onnxruntime_session,
    parse,
    random,
    run,
    tensor,
)

BOUNDS = {
    "int8": 0.05,
    "int8-dynamic": 0.03,
    "int8-weights": 0.02,
    "int4-weights": 0.25,
    "float8": 0.1,
    "float16": 0.001,
    "bfloat16": 0.01,
}


def network():
    nodes = [
        node("Conv", "x w1 b1", "c1", pads=[1, 1, 1, 1]),
        node("Relu", "c1", "r1"),
        node("MaxPool", "r1", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p w2", "c2"),
        node("Add", "c2 p", "sum"),
        node("Flatten", "sum", "flat"),
        node("Gemm", "flat w3 b3", "hidden", transB=1),
        node("Gather", "table ids", "embedded"),
        node("Add", "hidden embedded", "mixed"),
        node("Transpose", "table", "tied"),
        node("MatMul", "mixed tied", "y"),
    ]
    shapes = {
        "w1": (8, 3, 3, 3),
        "b1": (8,),
        "w2": (8, 8, 1, 1),
        "w3": (40, 72),
        "b3": (40,),
        "table": (50, 40),
    }
    inputs = {"x": tensor(np.float32, ["n", 3, 6, 6]), "ids": tensor(np.int64, ["n"])}
    constants = {name: random(*shape) / 4 for name, shape in shapes.items()}
    return model(nodes, inputs, {"y": tensor(np.float32, ["n", 50])}, constants, opset=17)


def samples(count=3):
    return ({"x": random(8, 3, 6, 6, seed=n), "ids": random(8, dtype=np.int64, seed=n)} for n in range(count))


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def stored_types(proto):
    return {onnx.TensorProto.DataType.Name(x.data_type) for x in proto.graph.initializer if len(x.dims) > 2}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "net.onnx", save_as_external_data=True, size_threshold=0)
    (tmp_path / "data").mkdir()
    for index, sample in enumerate(samples()):
        np.savez(f"data/{index}.npz", **sample)
    return tmp_path


@pytest.mark.parametrize("mode", ["int8", "int8-dynamic"])
def test_no_two_neighbouring_weights_can_saturate_a_16_bit_sum(mode):
    stored = {x.name: x for x in graphkiln.quantize(network(), mode, samples()).graph.initializer}
    for name in ("w2_narrow", "w3_narrow"):
        weights = onnx.numpy_helper.to_array(stored[name]).astype(int)
        assert 126 <= np.abs(weights[:, ::2] + weights[:, 1::2]).max() <= 128


@pytest.mark.parametrize("mode", BOUNDS)
def test_each_mode_gives_a_smaller_standard_model_that_is_close(mode):
    original, reports, (feeds,) = network(), [], samples(1)
    result = graphkiln.quantize(original, mode, samples(1), report=reports.append)
    assert original == network()
    onnx.checker.check_model(result, full_check=True)
    assert {x.domain for x in result.graph.node} == {""}
    assert result.ByteSize() < 0.6 * original.ByteSize()
    (expected,), (ours,) = run("ref", original, feeds), run("cpu", result, feeds)
    assert 0 < error(ours, expected) < BOUNDS[mode]
    assert error(ours, onnxruntime_outputs(result, feeds)[0]) < BOUNDS[mode] / 10
    assert reports[0].outputs == {"y": pytest.approx(error(ours, expected), rel=0.01)}
    assert set(reports[0].layers) == {"w1", "w2", "w3", "table"}


@pytest.mark.parametrize("mode", ["int4-weights", "int8-dynamic", "float16"])
def test_weights_that_branches_read_stay_narrow_inside_them(mode):
    original = parse(
        """(bool first, float[n, 256] x) => (float[n, 256] y) {
            y = If(first) <
                then_branch = a () => (float[n, 256] z) { h = MatMul(x, w) z = Relu(h) },
                else_branch = b () => (float[n, 256] z) { h = MatMul(x, w) z = Neg(h) }
            >
        }""",
        opset=17,
    )
    original.graph.initializer.append(onnx.numpy_helper.from_array(random(256, 256), "w"))
    result = graphkiln.quantize(original, mode)
    onnx.checker.check_model(result, full_check=True)
    assert [x.op_type for x in result.graph.node] == ["If"]
    program = graphkiln.compile(result)
    for first in (True, False):
        feeds = {"first": np.array(first), "x": random(3, 256)}
        assert 0 < error(program.run(feeds)["y"], run("ref", original, feeds)[0]) < BOUNDS[mode]
        assert max(kernel.bytes for kernel in program.profile(feeds, 1).kernels) < 256 * 256 * 4


def test_float8_with_no_calibration_suits_inputs_of_any_size():
    sides = {"x": tensor("f", ["n", 64])}, {"y": tensor("f", ["n", 32])}
    layer = model([node("MatMul", "x w", "y")], *sides, {"w": random(64, 32)})
    result = graphkiln.quantize(layer, "float8")
    onnx.checker.check_model(result, full_check=True)
    program = graphkiln.compile(result)
    for size in 1e-9, 1, 1e9:
        feeds = {"x": random(9, 64) * np.float32(size)}
        actual = program.run(feeds)["y"]
        assert 0.01 < error(actual, run("ref", layer, feeds)[0]) < 0.06
        assert error(actual, onnxruntime_outputs(result, feeds)[0]) < 1e-3
    for rows in 0, 3:
        assert not program.run({"x": np.zeros((rows, 64), np.float32)})["y"].any()


@pytest.mark.parametrize("activation", [node("Relu", "t", "u"), node("Clip", "t low high", "u")])
def test_onnx_runtime_keeps_the_activation_before_a_layer_of_float8(activation):
    nodes, feeds = [node("MatMul", "x w", "t"), activation, node("MatMul", "u w", "y")], {"x": random(9, 8)}
    constants = {"w": random(8, 8), "low": np.float32(0), "high": np.float32(2)}
    result = graphkiln.quantize(model(nodes, feeds, ["y"], constants), "float8", [feeds])
    (actual,) = onnxruntime_session(result, optimised=True).run(None, feeds)
    assert error(actual, run("cpu", result, feeds)[0]) < 1e-3


def test_max_error_keeps_the_costliest_layers_in_float():
    reports = []
    graphkiln.quantize(network(), "int4-weights", samples(), max_error=0.03, report=reports.append)
    assert reports[0].kept_in_float == ("w3",)
    assert 0 < reports[0].outputs["y"] <= 0.03
    assert stored_types(graphkiln.quantize(network(), "int8", samples(), max_error=0)) == {"FLOAT"}


def test_a_percentile_leaves_an_outlier_out():
    layer = model([node("MatMul", "x w", "y")], {"x": random(500, 8)}, ["y"], {"w": random(8, 4)})
    x = random(500, 8)
    x[0, 0] = 1000

    def scale(**options):
        constants = graphkiln.quantize(layer, "int8", [{"x": x}], **options).graph.initializer
        return next(onnx.numpy_helper.to_array(c) for c in constants if c.name == "x_scale")

    assert scale() == pytest.approx((1000 - x.min()) / 255)
    assert scale(percentile=99.9) < 8 / 255


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "int8 needs calibration data"),
        ([], "calibration data is empty"),
        (3, "not a int"),
        ([np.zeros(3)], "sample 0 is a ndarray"),
        ([*samples(1), {"x": random(8, 3, 6, 6)}], "sample 1: .*ids"),
        ([{"x": random(8, 3, 6), "ids": np.zeros(8, np.int64)}], "sample 0: .*'x'"),
        ([{"x": np.full((1, 3, 6, 6), np.nan, np.float32), "ids": np.zeros(1, np.int64)}], "NaN"),
        ("absent", "absent is missing"),
        (".", "has no .npz files"),
        ("data", r"1\.npz is not a \.npy or \.npz file"),
    ],
)
def test_bad_calibration_data_is_explained(folder, calibration, message):
    (folder / "data" / "1.npz").write_text("text")
    with pytest.raises(InputError, match=message):
        graphkiln.quantize("net.onnx", "int8", calibration)


def test_bad_requests_are_explained():
    with pytest.raises(GraphkilnError, match="unknown mode 'int3'; choose from int8"):
        graphkiln.quantize(network(), "int3")
    with pytest.raises(GraphkilnError, match="percentile must be above 50"):
        graphkiln.quantize(network(), "int8", samples(), percentile=0.999)
    with pytest.raises(ModelError, match="nothing to quantise"):
        graphkiln.quantize(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"), "float16")


def command(capsys, text):
    with pytest.raises(SystemExit) as stop:
        main(text.split())
    printed = capsys.readouterr()
    assert not stop.value.code, printed.err
    return printed


def test_the_command(folder, capsys):
    report = json.loads(command(capsys, "quantize net.onnx int8 --calibration data --json").out)
    assert 0 < report["outputs"]["y"] < BOUNDS["int8"]
    assert stored_types(onnx.load("net.int8.onnx")) == {"INT8"}
    assert "layer w3" in command(capsys, "quantize net.onnx --bf16 -o half.onnx").out
    assert stored_types(onnx.load("half.onnx")) == {"BFLOAT16"}


def test_a_result_too_large_for_one_file_gets_external_data(folder, capsys, monkeypatch):
    monkeypatch.setattr(protos, "_MOST_INLINE_BYTES", 100)
    assert "half.onnx.data" in command(capsys, "quantize net.onnx float16 -o half.onnx").out
    (feeds,) = samples(1)
    (expected,) = run("ref", graphkiln.quantize("net.onnx", "float16"), feeds)
    np.testing.assert_array_equal(run("ref", onnx.load("half.onnx"), feeds)[0], expected)


@pytest.mark.parametrize("name", ["quantize", "compile"])
def test_the_model_is_not_overwritten(folder, capsys, name):
    with pytest.raises(SystemExit, match="1"):
        main([name, "net.onnx", "--fp16", "-o", "net.onnx"])
    assert "is the model itself" in capsys.readouterr().err


def test_other_commands_quantise_first(folder, capsys):
    assert "--calibration" in command(capsys, "run net.onnx --int8").err
    command(capsys, "compile net.onnx --int4-weights")
    (feeds,) = samples(1)
    (expected,) = run("cpu", graphkiln.quantize("net.onnx", "int4-weights"), feeds)
    np.testing.assert_array_equal(graphkiln.load("net.kiln").run(feeds)["y"], expected)


@pytest.mark.parametrize("mode", ["float8", "float16", "bfloat16", "int8"])
def test_migraphx_functions(folder, mode):
    program, (feeds,) = migraphx.parse_onnx("net.onnx", default_dim_value=8), samples(1)
    if mode == "int8":
        migraphx.quantize_int8(program, migraphx.get_target("cpu"), [feeds])
    elif mode == "float8":
        migraphx.quantize_fp8(program, migraphx.get_target("cpu"))
    else:
        (migraphx.quantize_fp16 if mode == "float16" else migraphx.quantize_bf16)(program)
    assert 0 < error(np.array(program.run(feeds)[0]), run("ref", network(), feeds)[0]) < BOUNDS[mode]
    with pytest.raises(GraphkilnError, match="before it is compiled"):
        migraphx.quantize_fp16(program)


def weights_in_subgraphs():
    """Both branches call their weights `w`. One is a Constant that a loop reads, and one an initializer."""
    rows, flag = tensor("f", [2, 32]), tensor("?", [])
    body = graph(
        [node("MatMul", "state w", "next"), node("Identity", "go", "more")],
        {"trip": tensor("q", []), "go": flag, "state": rows},
        {"more": flag, "next": rows},
    )
    looped = [
        node("Constant", [], "w", value=random(32, 32) / 6),
        node("Loop", ["trips", "", "x"], "a", body=body),
        node("Constant", [], "given_out", value=random(2, 32)),
    ]
    direct = [node("MatMul", "x w", "b"), node("Neg", "x", "other")]
    branches = {
        "then_branch": graph(looped, {}, {"a": rows, "given_out": rows}),
        "else_branch": graph(direct, {}, {"b": rows, "other": rows}, {"w": random(32, 32, seed=1)}),
    }
    choice = node("If", "c", "y z", **branches)
    return model([choice], {"c": flag, "x": rows}, {"y": rows, "z": rows}, {"trips": np.int64(2)}, opset=13)


@pytest.mark.parametrize("mode", BOUNDS)
def test_weights_that_a_subgraph_holds_are_quantised(mode):
    original, reports = weights_in_subgraphs(), []
    feeds = [{"c": np.array(c), "x": random(2, 32)} for c in (True, False)]
    quantised = graphkiln.quantize(original, mode, feeds, report=reports.append)
    onnx.checker.check_model(quantised)
    assert len(reports[0].layers) == 2
    assert quantised.ByteSize() < 0.7 * original.ByteSize()
    for feed in feeds:
        (y, z), (exact_y, exact_z) = onnxruntime_outputs(quantised, feed), run("ref", original, feed)
        assert 0 < np.linalg.norm(y - exact_y) < BOUNDS[mode] * np.linalg.norm(exact_y)
        assert np.array_equal(z, exact_z)
