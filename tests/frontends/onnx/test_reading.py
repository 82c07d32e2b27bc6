"""Model files, as people bring them."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphkiln
from graphkiln import ModelError
from graphkiln.frontends.onnx import read_model
from graphkiln.frontends.onnx.loading import load_with_data
from tests.onnx_models import check, model, node, random, run, tensor

X, WEIGHT = random(4), random(4, seed=1)


def scaling():
    return model([node("Mul", "x weight", "y")], {"x": X}, ["y"], {"weight": WEIGHT})


def with_external_weight(location, **fields):
    proto = scaling()
    weight = proto.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        weight.external_data.add(key=key, value=str(value))
    return proto


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents if isinstance(contents, bytes) else contents.SerializeToString())
    return path


def assert_scales(source):
    check("ref", source, {"x": X}, X * WEIGHT)


def test_a_model_may_be_a_path_bytes_or_a_proto(tmp_path):
    path = write(tmp_path / "mes modèles" / "a {b} %s.onnx", scaling())
    for source in path, str(path), path.read_bytes(), scaling():
        assert_scales(source)
    with pytest.raises(ModelError, match="not a dict"):
        read_model({})


@pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_text_formats_with_a_byte_order_mark_and_windows_line_ends(tmp_path, suffix):
    path, proto = tmp_path / f"model{suffix}", scaling()
    proto.graph.output[0].type.CopyFrom(tensor(np.float32, [4]))
    onnx.save(proto, path)
    assert_scales(write(path, b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n")))
    with pytest.raises(ModelError, match="not an ONNX model"):
        read_model(write(path, path.read_bytes()[:60]))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS"),
        (b"<!DOCTYPE html><title>Sign in</title>", "not an ONNX model"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, contents, cause):
    with pytest.raises(ModelError, match=f"bad.onnx.*{cause}"):
        read_model(write(tmp_path / "bad.onnx", contents))


def test_names_that_are_not_utf8(target):
    proto = model([node("Neg", "caf@", "th@")], {"caf@": X}, ["th@"])
    program = graphkiln.compile(proto.SerializeToString().replace(b"@", b"\xe9"), target)
    assert program.run({r"caf\xe9": X})[r"th\xe9"].tolist() == (-X).tolist()


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="a pipe has no path")
def test_a_model_from_a_pipe_can_be_saved(tmp_path):
    source, sink = os.pipe()
    os.write(sink, scaling().SerializeToString())
    os.close(sink)
    program = graphkiln.compile(f"/dev/fd/{source}", "ref")
    os.close(source)
    program.save(tmp_path / "m.kiln")
    assert graphkiln.load(tmp_path / "m.kiln").run({"x": X})["y"].tolist() == (X * WEIGHT).tolist()


def test_a_missing_file_and_a_folder(tmp_path):
    for path in tmp_path / "absent.onnx", tmp_path:
        with pytest.raises(ModelError, match=path.name):
            read_model(path)


def test_a_file_cut_short_anywhere_is_refused():
    contents = scaling().SerializeToString()
    for length in range(len(contents)):
        with pytest.raises(ModelError):
            read_model(contents[:length])


@pytest.mark.parametrize("offset", [0, 3, 8])
def test_external_data(tmp_path, offset):
    data = write(tmp_path / "data" / "w.bin", bytes(offset) + WEIGHT.tobytes() + b"rest")
    path = write(tmp_path / "model.onnx", with_external_weight("data/w.bin", offset=offset))
    assert_scales(path)
    assert read_model(path).files == {"data/w.bin": str(data)}


def test_the_hugging_face_cache_links_a_model_and_its_data_into_one_store(tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(write(tmp_path / "blobs" / "1", with_external_weight("w.bin")))
    (snapshot / "w.bin").symlink_to(write(tmp_path / "blobs" / "2", WEIGHT.tobytes()))
    for _ in "compiled", "cached":
        check("cpu", snapshot / "model.onnx", {"x": X}, X * WEIGHT)
    assert_scales(load_with_data(snapshot / "model.onnx"))


def test_a_link_to_the_model_alone_finds_the_data_beside_its_target(tmp_path):
    write(tmp_path / "store" / "w.bin", WEIGHT.tobytes())
    (tmp_path / "latest.onnx").symlink_to(write(tmp_path / "store" / "m.onnx", with_external_weight("w.bin")))
    assert_scales(tmp_path / "latest.onnx")


def test_external_data_cannot_leave_the_folder(tmp_path):
    outside, folder = write(tmp_path / "other.bin", WEIGHT.tobytes()), tmp_path / "model"
    folder.mkdir()
    (folder / "link.bin").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in "../other.bin", outside, "link.bin", "up/other.bin":
        with pytest.raises(ModelError, match="outside the model's folder"):
            read_model(write(folder / "model.onnx", with_external_weight(location)))


@pytest.mark.parametrize(
    ("location", "fields", "cause"),
    [
        ("gone.bin", {}, "gone.bin.* is missing"),
        ("w.bin", {"offset": 4}, "has only 16"),
        ("w.bin", {"offset": -1}, "byte -1"),
        ("w.bin", {"length": 8}, "takes 16 bytes"),
        ("w.bin", {"offset": "soon"}, "soon"),
        ("w\0.bin", {}, ""),
        ("w" * 5000, {}, ""),
    ],
    ids=range(7),
)
def test_bad_external_data(tmp_path, location, fields, cause):
    write(tmp_path / "w.bin", WEIGHT.tobytes())
    with pytest.raises(ModelError, match=f"'weight'.*{cause}"):
        read_model(write(tmp_path / "model.onnx", with_external_weight(location, **fields)))


def test_external_data_needs_a_path():
    with pytest.raises(ModelError, match="by its path"):
        read_model(with_external_weight("w.bin"))


@pytest.mark.parametrize("code", helper.get_all_tensor_dtypes(), ids=TensorProto.DataType.Name)
def test_every_element_type_is_read_from_raw_bytes_and_from_fields(code):
    elements = np.array(["1", "é", ""] if code == TensorProto.STRING else [1, 1, 1])
    expected = elements.astype(helper.tensor_dtype_to_np_dtype(code))
    for stored in numpy_helper.from_array(expected), helper.make_tensor("", code, [3], expected.tolist()):
        check("ref", model([node("Constant", "", "y", value=stored)], {}, ["y"]), {}, expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"raw_data": bytes(15)},
        {"float_data": [1, 2, 3]},
        {"float_data": [1, 2, 3, 4], "dims": [-1]},
        {"raw_data": bytes(16), "data_type": 99},
        {"raw_data": bytes(32), "data_type": TensorProto.STRING},
        {"dims": [2**40, 2**40]},
        {"raw_data": bytes(4), "dims": [1] * 70},
    ],
)
def test_a_damaged_initializer_is_named(fields):
    proto = scaling()
    proto.graph.initializer[0].CopyFrom(
        TensorProto(**{"name": "weight", "dims": [4], "data_type": 1} | fields)
    )
    with pytest.raises(ModelError, match="'weight'"):
        read_model(proto)


def test_strings_have_no_raw_form():
    stored = TensorProto(dims=[1], data_type=TensorProto.STRING, raw_data=bytes(8))
    with pytest.raises(ModelError, match="strings cannot be stored as raw"):
        read_model(model([node("Constant", "", "y", value=stored)], {}, ["y"]))


def sparse_model(indices, shape):
    proto = model([node("Neg", "w", "y")], {}, ["y"])
    values, indices = (
        numpy_helper.from_array(np.array([5, 7]), "w"),
        numpy_helper.from_array(np.array(indices)),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, shape))
    return proto


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers(indices):
    assert run("ref", sparse_model(indices, [2, 2]), {})[0].tolist() == [[0, -5], [-7, 0]]


@pytest.mark.parametrize(("indices", "shape"), [([1, 4], [2, 2]), ([1], [2, 2]), ([0, 1], [2**20, 2**20])])
def test_a_damaged_sparse_initializer_is_named(indices, shape):
    with pytest.raises(ModelError, match="sparse tensor 'w'"):
        graphkiln.compile(sparse_model(indices, shape), target="ref")
