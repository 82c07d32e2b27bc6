"""Reading a model with its large tensors cut out, and without the `onnx` package."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphkiln
from graphkiln.frontends.onnx import tensors
from graphkiln.frontends.onnx.wire import without_large_data
from graphkiln.ir import DType
from tests.onnx_models import assert_same, model, node, random

A, B, C = (random(80, 80, seed=seed) for seed in range(3))


def constant(name, array):
    return node("Constant", "", name, value=numpy_helper.from_array(array))


def with_tensors_everywhere():
    """It gives `x + A + B + C`."""
    result = helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, None)
    branch = helper.make_graph(
        [node("Add", "b c", "inner")], "", [], [result], [numpy_helper.from_array(C, "c")]
    )
    nodes = [
        constant("b", B),
        constant("b", B),
        constant("a", A),
        node("If", "yes", "t", then_branch=branch, else_branch=branch),
        node("Sum", "x a t", "y"),
    ]
    return model(nodes, {"x": A}, ["y"], {"a": A, "yes": np.array(True)})


def test_every_large_tensor_is_cut_out_and_found_again():
    contents = with_tensors_everywhere().SerializeToString()
    rest, cut = without_large_data(memoryview(contents))
    assert len(rest) < 1000 and len(cut) == 6
    assert_same(graphkiln.compile(contents, "ref").run({"x": A})["y"], A + A + B + C)


def test_constants_of_one_name_still_clash_if_they_differ():
    contents = model([constant("y", A), constant("y", B)], {}, ["y"]).SerializeToString()
    with pytest.raises(graphkiln.ModelError, match="already has a value"):
        graphkiln.compile(contents, "ref")


@pytest.mark.parametrize("ending", [b"\x80", b"\x0b", b"\x3a\xff\xff\x7f", b"\x08" + b"\xff" * 20])
def test_damage_is_left_for_protobuf_to_refuse(ending):
    with pytest.raises(graphkiln.ModelError, match="cut short or damaged"):
        graphkiln.compile(with_tensors_everywhere().SerializeToString() + ending, "ref")


@pytest.mark.parametrize("name", ["w", "ww", "www", "wwww"])  # one of these leaves the data aligned
def test_a_file_may_be_written_over_while_its_weights_are_interpreted(tmp_path, name):
    table = random(600, 600)
    onnx.save(model([node("Add", f"x {name}", "y")], {"x": table}, ["y"], {name: table}), tmp_path / "m.onnx")
    program = graphkiln.compile(tmp_path / "m.onnx", "ref")
    (tmp_path / "m.onnx").write_bytes(bytes(2 * table.nbytes))
    assert_same(program.run({"x": table})["y"], 2 * table)


@pytest.mark.parametrize("code", helper.get_all_tensor_dtypes())
def test_element_types_are_those_of_the_onnx_package(code):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    assert tensors.element_type(code) is DType.of(dtype) and DType.of(dtype).numpy == dtype


@pytest.mark.parametrize("protobuf", ["upb", "python"])
def test_a_plain_model_needs_no_slow_import_and_a_later_onnx_has_the_same_classes(tmp_path, protobuf):
    onnx.save(with_tensors_everywhere(), tmp_path / "m.onnx")
    script = """
import sys, graphkiln
graphkiln.compile(sys.argv[1], "ref")
assert not {"onnx", "ml_dtypes"} & sys.modules.keys()
import onnx, pickle
graphkiln.compile(pickle.loads(pickle.dumps(onnx.load(sys.argv[1]))), "ref")
"""
    environment = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": protobuf}
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], check=True, env=environment)
