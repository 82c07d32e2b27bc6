"""The settings of a session and of a run."""

import copyreg
import json
import pickle
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln
import graphkiln.compat.onnxruntime as ours
from graphkiln import GraphkilnError, InputError
from graphkiln.compat.onnxruntime import _environment
from graphkiln.runtime.processor import runnable_cpus
from tests.full_disk import contents, full_disk
from tests.onnx_models import assert_same, model, node, parse, random, tensor
from tests.processes import ENDLESS, PATIENT_SECONDS

X, W = random(16, 128), random(128, 128)


def layer():
    product = node("MatMul", "x w", "y", name="dense")
    return model([product], {"x": tensor("f", ["n", 128])}, {"y": tensor("f", ["n", 128])}, {"w": W})


LAYER = layer().SerializeToString()


def session_with(entries, source=LAYER, ort=ours):
    options = ort.SessionOptions()
    for entry in entries.items():
        options.add_session_config_entry(*entry)
    return ort.InferenceSession(source, options)


def test_options_and_descriptions_can_be_keys(ort):
    keys = ort.SessionOptions(), ort.RunOptions(), ort.InferenceSession(LAYER).get_inputs()[0]
    assert len({*keys, *keys}) == 3


def test_a_missing_entry_is_a_runtime_error(ort):
    for read in ort.SessionOptions().get_session_config_entry, ort.RunOptions().get_run_config_entry:
        with pytest.raises(RuntimeError, match="absent"):
            read("absent")


def test_a_scalar_may_be_given_as_a_vector_of_one(ort):
    scaling = parse("(float[2] x, float k) => (float[2] y) { y = Mul(x, k) }").SerializeToString()
    (y,) = ort.InferenceSession(scaling).run(None, {"x": np.float32([1, 2]), "k": np.float32([3])})
    assert y.tolist() == [3, 6]


def test_a_value_of_maps_has_a_type(ort):
    zipping = node("ZipMap", "x", "y", domain="ai.onnx.ml", classlabels_strings=["a", "b"])
    (source := model([zipping], {"x": X[:, :2]}, ["y"])).opset_import.add(domain="ai.onnx.ml", version=1)
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(X[:, :2].copy())}
    (y,) = ort.InferenceSession(source.SerializeToString()).run_with_ort_values(None, feed)
    assert y.data_type() == "seq(map(string,tensor(float)))"


def test_options_of_the_wrong_kind_are_named():
    with pytest.raises(GraphkilnError, match="is a SessionOptions"):
        ours.InferenceSession(LAYER, {"intra_op_num_threads": 1})
    with pytest.warns(UserWarning, match="3 is not available"):
        session = ours.InferenceSession(LAYER, providers=[3])
    with pytest.raises(InputError, match="must be a RunOptions"):
        session.run(None, {"x": X}, "quickly")
    with pytest.raises(InputError, match="io_binding"):
        session.run_with_iobinding({"x": X})


def test_the_other_packages_options_give_their_threads(theirs):
    (options := theirs.SessionOptions()).intra_op_num_threads = 1
    with pytest.warns(UserWarning, match="only their threads"):
        assert ours.InferenceSession(LAYER, options).get_session_options().intra_op_num_threads == 1


class Released:
    """Pickles as an object of that class did, with just those attributes."""

    def __init__(self, kind, **state):
        self.kind, self.state = kind, state

    def __reduce__(self):
        return copyreg._reconstructor, (self.kind, object, None), self.state


def test_the_first_releases_pickles_of_a_session_and_its_options_open():
    options, program = Released(ours.SessionOptions, logid="a", _entries={}), graphkiln.compile(LAYER)
    old = Released(ours.InferenceSession, _options=options, _program=program, _model=LAYER)
    session = pickle.loads(pickle.dumps(old))
    for each in session, ours.InferenceSession(LAYER, session.get_session_options()):
        assert (each.get_session_options().logid, each.get_outputs()[0].shape) == ("a", ["n", 128])
        assert np.array_equal(each.run(None, {"x": X})[0], program.run({"x": X})["y"])


@pytest.mark.skipif("x86-64-v3" not in runnable_cpus(), reason="needs a CPU on which int16 is quicker")
def test_the_precision_entry_takes_effect():
    full, fast = (graphkiln.compile(LAYER, precision=x).run({"x": X})["y"] for x in ("full", "fast"))
    assert not np.array_equal(full, fast)
    for value, expected in ((None, full), ("full", full), ("fast", fast)):
        session = session_with({"graphkiln.precision": value} if value else {})
        assert np.array_equal(session.run(None, {"x": X})[0], expected)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"graphkiln.precision": "half"}, "unknown precision 'half'; choose from full, fast"),
        ({"graphkiln.precision": ""}, "unknown precision ''"),
        ({"graphkiln.precison": "fast"}, "unknown entry 'graphkiln.precison'"),
    ],
)
def test_another_value_or_entry_is_refused(entries, message):
    with pytest.raises(GraphkilnError, match=message):
        session_with(entries)


def test_what_cannot_be_honoured_is_not_passed_over(monkeypatch):
    with pytest.warns(match="set_denormal_as_zero"):
        session_with({"session.set_denormal_as_zero": "1"})
    with pytest.raises(GraphkilnError, match="register_operator"):
        ours.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(GraphkilnError, match="LoRA"):
        ours.RunOptions().add_active_adapter(object())
    monkeypatch.setattr(_environment, "is_seeded", False)
    ours.set_seed(1)
    noise = "(float[2] x) => (float[2] y) {{ y = RandomNormalLike{}(x) }}"
    ours.InferenceSession(parse(noise.format("<seed=1.0>")).SerializeToString())
    with pytest.raises(GraphkilnError, match="set_seed cannot make RandomNormalLike 'y' repeatable"):
        ours.InferenceSession(parse(noise.format("")).SerializeToString())


@pytest.mark.parametrize(("kind", "name"), [("name", "n"), ("denotation", "data_batch")])
def test_an_override_pins_an_axis(ort, kind, name):
    (proto := layer()).graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options := ort.SessionOptions(), f"add_free_dimension_override_by_{kind}")(name, 16)
    session = ort.InferenceSession(proto.SerializeToString(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [16, 128]
    assert_same(session.run(None, {"x": X}), [X @ W])
    with pytest.raises(Exception, match="16"):
        session.run(None, {"x": X[:2]})


@pytest.fixture
def split(tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(
    "give",
    [
        lambda options, value, _: options.add_initializer("w", value),
        lambda options, value, _: options.add_external_initializers(["w"], [value]),
        lambda options, _, data: options.add_external_initializers_from_files_in_memory(
            ["w.bin"], [data], [len(data)]
        ),
    ],
    ids=["shared", "external", "file"],
)
def test_weights_from_the_caller(ort, split, give):
    ort.InferenceSession(str(split))  # its code must not be taken from the cache for other weights
    value, data = ort.OrtValue.ortvalue_from_numpy(other := -W), other.tobytes()
    give(options := ort.SessionOptions(), value, data)
    assert_same(ort.InferenceSession(str(split), options).run(None, {"x": X}), [X @ other])


def test_a_folder_of_data_for_a_model_in_memory(ort, split):
    entries = {"session.model_external_initializers_file_folder_path": str(split.parent)}
    assert_same(session_with(entries, split.read_bytes(), ort).run(None, {"x": X}), [X @ W])


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [("v", W, "no initializer 'v'"), ("w", W[:2], r"'w' must be float\[128, 128\]")],
)
def test_wrong_weights_are_named(name, array, message):
    (options := ours.SessionOptions()).add_external_initializers([name], [ours.OrtValue(array)])
    with pytest.raises(InputError, match=message):
        ours.InferenceSession(LAYER, options)


def test_the_written_model_stands_alone(split, tmp_path):
    (folder := tmp_path / "out").mkdir()
    ours.InferenceSession(split, ours.SessionOptions(optimized_model_filepath=str(folder / "o.onnx")))
    assert_same(ours.InferenceSession(folder / "o.onnx").run(None, {"x": X}), [X @ W])


def test_on_a_full_disk_the_model_that_was_written_before_stays(tmp_path):
    options = ours.SessionOptions(optimized_model_filepath=str(tmp_path / "o.onnx"))
    ours.InferenceSession(LAYER, options)
    with pytest.raises(GraphkilnError, match=r"cannot write .*o\.onnx"), full_disk():
        ours.InferenceSession(LAYER, options)
    assert contents(tmp_path) == {tmp_path / "o.onnx": LAYER}


def test_a_profile_names_the_runs_and_nodes(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(LAYER, options)
    for _ in range(2):
        assert_same(session.run(None, {"x": X}), [X @ W])
    names = [event["name"] for event in json.loads(Path(session.end_profiling()).read_text())]
    assert names.count("model_run") == sum("dense" in x and x.endswith("_kernel_time") for x in names) == 2


# As it is freed, the original's session waits for its threads, and one may still want the GIL for a callback.
KEPT_SESSIONS = []


def test_run_async_calls_back_with_results_or_an_error(ort):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session, feed = ort.InferenceSession(LAYER, options), {"x": X}
    KEPT_SESSIONS.append(session)
    session.run_async(["y"], feed, lambda *given: calls.put(given), "mine")
    results, data, error = calls.get(timeout=PATIENT_SECONDS)
    assert_same(results, [X @ W])
    assert (data, error) == ("mine", "")
    session.run_async(["y"], {"x": X[:, :2].copy()}, lambda *given: calls.put(given), None)
    assert "x" in calls.get(timeout=PATIENT_SECONDS)[2]


def test_terminate_refuses_runs_until_it_is_cleared(ort):
    session, options = ort.InferenceSession(LAYER), ort.RunOptions()
    options.terminate = True
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert_same(session.run(None, {"x": X}, options), [X @ W])


def test_terminate_ends_a_loop_on_another_thread():
    session, options, errors = (
        ours.InferenceSession(parse(ENDLESS).SerializeToString()),
        ours.RunOptions(),
        [],
    )

    def work():
        try:
            session.run(None, {"x": np.ones(1, "f")}, options)
        except GraphkilnError as error:
            errors.append(str(error))

    (worker := threading.Thread(target=work, daemon=True)).start()
    worker.join(0.3)
    assert worker.is_alive()
    options.terminate = True
    worker.join(PATIENT_SECONDS)
    assert len(errors) == 1 and "terminate flag" in errors[0]
