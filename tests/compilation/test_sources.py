"""The ways to give `compile` a model other than by its path, and what it says of other frameworks' files."""

import gzip
import io
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import ModelError
from graphkiln.cli import main
from graphkiln.compat import migraphx
from tests.onnx_models import model, node, random

X, W = random(300), random(300, seed=1)


def scaling():
    return model([node("Mul", "x w", "y")], {"x": X}, ["y"], {"w": W})


def assert_scales(source):
    np.testing.assert_array_equal(graphkiln.compile(source, "ref").run({"x": X})["y"], X * W)


@pytest.fixture
def split_model(tmp_path):
    onnx.save(scaling(), path := tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx_data")
    assert (tmp_path / "m.onnx_data").stat().st_size == W.nbytes
    return path


@pytest.fixture
def hub(split_model, monkeypatch):
    client = SimpleNamespace(snapshot_download=lambda repository, **_: str(split_model.parent))
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)


def test_a_hub_address(hub):
    assert_scales("hf://owner/repo/m.onnx")


def test_a_missing_hub_file_goes_by_its_hub_name(hub, tmp_path):
    with pytest.raises(ModelError, match=r"hf://owner/repo/n.onnx: owner/repo has no file n.onnx") as caught:
        graphkiln.compile("hf://owner/repo/n.onnx")
    assert str(tmp_path) not in str(caught.value)


@pytest.mark.parametrize("buffering", [-1, 0])
def test_an_open_file_finds_its_external_data(split_model, buffering):
    with open(split_model, "rb", buffering) as file:
        assert_scales(file)


def test_a_raw_file_may_be_named_by_a_path_object(split_model):
    with io.FileIO(split_model) as file:
        assert_scales(file)


def test_compile_sends_a_saved_program_to_load(tmp_path):
    graphkiln.compile(scaling(), "ref").save(tmp_path / "m.kiln")
    with pytest.raises(ModelError, match=r"a saved program.*graphkiln\.load"):
        graphkiln.compile(tmp_path / "m.kiln")


def test_a_stream_is_read_from_where_it_stands(tmp_path):
    contents = scaling().SerializeToString()
    assert_scales(io.BytesIO(contents))
    (path := tmp_path / "m.bin").write_bytes(b"header" + contents)
    with open(path, "rb") as file:
        file.read(6)
        assert_scales(file)
    path.write_bytes(gzip.compress(contents))
    with gzip.open(path) as file:
        assert_scales(file)


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be replaced")
def test_an_open_file_counts_and_not_what_took_its_name(tmp_path):
    onnx.save(scaling(), path := tmp_path / "m.onnx")
    with open(path, "rb") as file:
        path.unlink()
        path.write_bytes(b"something else")
        assert_scales(file)


def test_a_file_that_cannot_be_read_is_named(split_model):
    with open(split_model) as file, pytest.raises(ModelError, match=r'm.onnx is open as text.*"rb"'):
        graphkiln.compile(file)
    with open(split_model, "rb") as file, pytest.raises(ModelError, match=r"m.onnx.*read to its end"):
        file.read()
        graphkiln.compile(file)
    with pytest.raises(ModelError, match=r"cannot read .*m.onnx.*closed"):
        graphkiln.compile(file)
    with open(split_model, "ab") as file, pytest.raises(ModelError, match=r"cannot read .*m.onnx"):
        graphkiln.compile(file)


@pytest.fixture
def no_tensorflow(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)


@pytest.mark.parametrize(
    ("name", "start", "told"),
    [
        ("m.pt", b"PK\x03\x04", "PyTorch.*example_inputs.*torch.onnx.export"),
        ("m.safetensors", b'\x40\0\0\0\0\0\0\0{"w"', "safetensors.*no graph"),
        ("m.onnx", b'\x40\0\0\0\0\0\0\0{"w"', "safetensors"),
        ("m.pb", b"\x0a\x03\x0a\x01x", r"TensorFlow graph.*pip install 'graphkiln\[tensorflow\]'"),
        ("m.keras", b"PK\x03\x04", "Keras.*pip install"),
        ("m.keras", b"damaged", "Keras.*an intact one"),
        ("m.h5", b"\x89HDF\r\n", "Keras model in HDF5"),
        ("m.tflite", b"\x1c\0\0\0TFL3", "TensorFlow Lite.*pip install"),
        ("m.gguf", b"GGUF\x03", "GGUF"),
        ("m.ort", b"\x14\0\0\0ORTM", "ONNX Runtime's own format"),
        ("m.pb", scaling().SerializeToString()[:200], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("no_tensorflow")
def test_another_format_is_named(tmp_path, name, start, told):
    (tmp_path / name).write_bytes(start + bytes(20))
    with pytest.raises(ModelError, match=f"{name} .*{told}"):
        graphkiln.compile(tmp_path / name)


@pytest.mark.usefixtures("no_tensorflow")
def test_a_saved_model_folder_is_named(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    for path in tmp_path, tmp_path / "saved_model.pb":
        with pytest.raises(ModelError, match=r"SavedModel.*graphkiln\[tensorflow\]"):
            graphkiln.compile(path)


@pytest.mark.usefixtures("no_tensorflow")
def test_the_commands_and_parse_tf_name_the_extra(tmp_path, capsys):
    (path := tmp_path / "m.pb").write_bytes(b"\x0a\x03\x0a\x01x")
    with pytest.raises(SystemExit, match=r"^[12]$"):
        main(["verify", str(path)])
    assert "graphkiln[tensorflow]" in capsys.readouterr().err
    with pytest.raises(ModelError, match=r"graphkiln\[tensorflow\]"):
        migraphx.parse_tf(path)


@pytest.mark.parametrize("name", ["m.pb", "m.keras", "m.tflite"])
def test_an_onnx_model_may_have_any_extension(tmp_path, name):
    (tmp_path / name).write_bytes(scaling().SerializeToString())
    assert graphkiln.compile(tmp_path / name, "ref").inputs == graphkiln.compile(scaling(), "ref").inputs


def test_example_inputs_go_only_with_a_torch_module():
    with pytest.raises(ModelError, match=r"go with a torch\.nn\.Module, not a ModelProto"):
        graphkiln.compile(scaling(), example_inputs=(1,))


def test_no_framework_is_imported_for_an_onnx_model(tmp_path):
    (tmp_path / "m.onnx").write_bytes(scaling().SerializeToString())
    script = """
import sys
import graphkiln, graphkiln.cli, graphkiln.compat.migraphx
graphkiln.compile(sys.argv[1])
print(*sys.modules)
"""
    imported = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.onnx"], text=True).split()
    frameworks = "torch onnxscript onnx_ir tensorflow keras tf2onnx dask distributed ray onnxruntime"
    assert "graphkiln.runtime.program" in imported
    assert not set(imported) & {*frameworks.split(), "huggingface_hub"}
