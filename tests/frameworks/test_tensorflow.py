"""Conversions from TensorFlow, which `make test-tensorflow` runs."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import graphkiln
from graphkiln import ModelError
from graphkiln.cli import main
from graphkiln.compat import migraphx

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
pytest.importorskip("tf2onnx")
layers = keras.layers

FORMATS = ["frozen.pb", "saved", "model.keras", "model.tflite"]


def freeze(function, path, *specs):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    frozen = convert_variables_to_constants_v2(tf.function(function).get_concrete_function(*specs))
    path.write_bytes(frozen.graph.as_graph_def().SerializeToString())


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-4, atol=1e-6, strict=True)


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    image, extra = keras.Input((12, 10, 3), name="image"), keras.Input((4,), name="extra")
    x = layers.Conv2D(8, 3, padding="same")(image)
    x = layers.ReLU()(layers.BatchNormalization(moving_mean_initializer="random_normal")(x))
    x = layers.MaxPooling2D()(layers.DepthwiseConv2D(3, activation="swish")(x))
    x = layers.Concatenate()([layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(x)), extra])
    x = layers.LayerNormalization()(layers.Dense(16, activation="gelu")(x))
    x = keras.ops.gelu(4 * x, approximate=True)
    return keras.Model([image, extra], layers.Dense(5, activation="softmax", name="scores")(x))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    model.save(folder / "model.keras")
    model.export(folder / "saved", verbose=False)
    (folder / "model.tflite").write_bytes(
        tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved")).convert()
    )
    specs = [tf.TensorSpec(x.shape, name=x.name) for x in model.inputs]
    freeze(lambda *inputs: model(list(inputs)), folder / "frozen.pb", *specs)
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_tensorflows_answers(name, model, folder):
    program = graphkiln.compile(folder / name)
    assert program.fallbacks == []
    for batch in 1, 3:
        image, extra = random(batch, 12, 10, 3), random(batch, 4)
        (scores,) = program.run({"image": image, "extra": extra}).values()
        assert_close(scores, model([image, extra]))


@pytest.mark.parametrize("name", FORMATS)
def test_a_cached_start_needs_no_tensorflow(name, folder):
    graphkiln.compile(folder / name)
    script = """
import sys
sys.modules.update(tensorflow=None, tf2onnx=None, onnx=None, subprocess=None)
import graphkiln
print(sorted(graphkiln.compile(sys.argv[1]).inputs))
"""
    started = subprocess.check_output([sys.executable, "-c", script, folder / name], text=True)
    assert started == "['extra', 'image']\n"


@pytest.mark.parametrize("name", FORMATS)
def test_the_commands_take_each_format(name, folder, tmp_path, capsys):
    for command in ["verify", "--json"], ["compile", "-o", str(tmp_path / "model.kiln")]:
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*command, str(folder / name)])
        assert command[0] != "verify" or json.loads(capsys.readouterr().out)
    assert graphkiln.load(tmp_path / "model.kiln").inputs.keys() == {"image", "extra"}


def test_new_variables_are_converted_anew(model, folder, tmp_path):
    path = shutil.copytree(folder / "saved", tmp_path / "saved")
    graphkiln.compile(path)
    other = keras.models.clone_model(model)
    other.export(tmp_path / "other", verbose=False)
    shutil.copytree(tmp_path / "other/variables", path / "variables", dirs_exist_ok=True)
    inputs = {"image": random(2, 12, 10, 3), "extra": random(2, 4)}
    (scores,) = graphkiln.compile(path / "saved_model.pb").run(inputs).values()
    assert_close(scores, other(list(inputs.values())))


def test_a_sequential_recurrence_takes_any_length(tmp_path):
    parts = [layers.Embedding(20, 6), layers.LSTM(7, return_sequences=True), layers.GRU(4, name="state")]
    model = keras.Sequential([keras.Input((None,), dtype="int32", name="ids"), *parts])
    model.save(tmp_path / "model.keras")
    program = graphkiln.compile(tmp_path / "model.keras")
    for shape in (1, 3), (2, 9):
        ids = np.random.default_rng(0).integers(0, 20, shape, np.int32)
        assert_close(program.run({"ids": ids})["state"], model(ids))


def test_parse_tf_takes_and_gives_channels_first(tmp_path):
    weights, x = random(3, 3, 3, 2), random(2, 6, 5, 3)
    convolved = tf.nn.conv2d(x, weights, 1, "SAME").numpy()

    def network(x):
        return tf.nn.relu(tf.nn.conv2d(x, weights, 1, "SAME", name="convolved"))

    freeze(network, path := tmp_path / "graph", tf.TensorSpec((None, 6, 5, 3), name="x"))
    program = migraphx.parse_tf(path, batch_size=2)
    assert program.get_parameter_shapes()["x"].lens() == [2, 3, 6, 5]
    program.compile(migraphx.get_target("cpu"))
    assert_close(program.run({"x": x.transpose(0, 3, 1, 2)})[0], convolved.clip(0).transpose(0, 3, 1, 2))
    program = migraphx.parse_tf(path, False, map_input_dims={"x": x.shape}, output_names=["convolved"])
    program.compile(migraphx.get_target("cpu"))
    assert_close(program.run({"x": x})[0], convolved)


def test_a_keras_lambda_is_not_loaded(tmp_path):
    keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: x + 1)]).save(tmp_path / "model.keras")
    with pytest.raises(ModelError, match=r"model\.keras, a Keras model: .*Lambda"):
        graphkiln.compile(tmp_path / "model.keras")


@pytest.mark.parametrize("writer", ["WriteFile", "SaveV2"])
def test_a_saved_model_writes_no_file_as_it_loads(writer, tmp_path):
    (folder := tmp_path / "written").mkdir()

    class Writing(tf.lookup.KeyValueTensorInitializer):
        def initialize(self, table):
            name = str(folder / "file")
            if writer == "WriteFile":
                writing = tf.io.write_file(name, "text")
            else:
                writing = tf.raw_ops.SaveV2(
                    prefix=name, tensor_names=["a"], shape_and_slices=[""], tensors=[1.0]
                )
            with tf.control_dependencies([writing]):
                return super().initialize(table)

    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(Writing([1], [2]), 0)
    signature = tf.function(lambda x: x + 1).get_concrete_function(tf.TensorSpec([2], name="x"))
    tf.saved_model.save(module, tmp_path / "saved", signature)
    shutil.rmtree(folder)
    folder.mkdir()
    if writer == "WriteFile":
        with pytest.raises(ModelError, match="is a WriteFile, which could act outside the model"):
            graphkiln.compile(tmp_path / "saved")
    else:
        assert graphkiln.compile(tmp_path / "saved").run({"x": [1, 2]})["output_0"].tolist() == [2, 3]
    assert not list(folder.iterdir())
    tf.saved_model.load(tmp_path / "saved")
    assert list(folder.iterdir())  # so TensorFlow itself would have


def test_an_operator_with_no_onnx_form_is_named(tmp_path):
    freeze(tf.math.lgamma, tmp_path / "frozen.pb", tf.TensorSpec([2]))
    with pytest.raises(ModelError, match="Lgamma"):
        graphkiln.compile(tmp_path / "frozen.pb")


@pytest.mark.parametrize("name", ["frozen.pb", "model.keras", "model.tflite"])
def test_a_file_that_is_cut_short_is_named(name, folder, tmp_path):
    (tmp_path / name).write_bytes((folder / name).read_bytes()[:301])
    with pytest.raises(ModelError, match=f"cannot convert .*{name}"):
        graphkiln.compile(tmp_path / name)
