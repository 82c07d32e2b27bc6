import numpy as np
import onnx
import pytest
from onnx import helper

import graphkiln.compat.onnxruntime as ours
from graphkiln import GraphkilnError, InputError
from tests.onnx_models import assert_same, model, node, parse, random, tensor


@pytest.fixture
def path(tmp_path):
    inputs = {"x": tensor("f", ["n", 2]), "i": tensor("q", [None]), "w": tensor("f", [2])}
    scores = helper.make_sequence_type_proto(
        helper.make_map_type_proto(onnx.TensorProto.STRING, tensor("f", []))
    )
    outputs = {"y": tensor("f", ["n", 2]), "j": tensor("q", [None]), "z": scores}
    labelled = node("ZipMap", "y", "z", domain="ai.onnx.ml", classlabels_strings=["a", "b"])
    proto = model(
        [node("Mul", "x w", "y"), node("Neg", "i", "j"), labelled], inputs, outputs, {"w": [2.0, 3.0]}
    )
    proto.producer_name, proto.model_version = "maker", 3
    helper.set_model_props(proto, {"labels": "a b"})
    onnx.save(proto, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_a_session_answers_as_the_original_does(theirs, path):
    def observe(ort):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode, options.intra_op_num_threads = ort.ExecutionMode.ORT_SEQUENTIAL, 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        (run_options := ort.RunOptions()).add_run_config_entry(
            "memory.enable_memory_arena_shrinkage", "cpu:0"
        )
        session = ort.InferenceSession(str(path), sess_options=options, providers=["CPUExecutionProvider"])
        sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        meta, feed = session.get_modelmeta(), {"x": random(3, 2), "i": np.arange(2)}
        facts = [[(x.name, x.type, x.shape) for x in side] for side in sides], session.get_providers()
        about = meta.producer_name, meta.graph_name, meta.version, meta.custom_metadata_map
        return facts, about, session.run(None, feed) + session.run(["j", "y"], feed, run_options)

    (*described, results), (*expected, wanted) = observe(ours), observe(theirs)
    assert described == expected
    assert_same(results, wanted)


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enumerations_have_the_same_members(theirs, name):
    assert dict(getattr(ours, name).__members__) == {
        k: int(v) for k, v in getattr(theirs, name).__members__.items()
    }


def test_other_providers_warn_and_unknown_outputs_are_named(path):
    with pytest.warns(match="CUDAExecutionProvider"):
        session = ours.InferenceSession(path.read_bytes(), providers=[("CUDAExecutionProvider", {})])
    with pytest.raises(InputError, match="unknown output 'q'"):
        session.run(["q"], {"x": random(1, 2), "i": [1]})


def test_an_outputs_open_axes_have_the_declared_names(ort):
    joined = "(float[past] a, float[new] b) => (float[total] y) { y = Concat<axis=0>(a, b) }"
    (output,) = ort.InferenceSession(parse(joined).SerializeToString()).get_outputs()
    assert output.shape == ["total"]


@pytest.mark.filterwarnings("error")
def test_common_slips_are_explained():
    proto = model([node("Neg", "x", "out")], {"x": random(2)}, ["out"])
    with pytest.raises(GraphkilnError, match="a path or bytes, not a ModelProto"):
        ours.InferenceSession(proto)
    with pytest.raises(GraphkilnError, match="`providers` by keyword"):
        ours.InferenceSession(proto.SerializeToString(), ["CPUExecutionProvider"])
    session = ours.InferenceSession(proto.SerializeToString(), providers="CPUExecutionProvider")
    for outputs in ("out", session.get_outputs()):
        with pytest.raises(InputError, match=r"a list of names from \['out'\]"):
            session.run(outputs, {"x": random(2)})
