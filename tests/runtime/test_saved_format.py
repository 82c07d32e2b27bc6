"""Version 1 of the `.kiln` format, as docs/deployment.md lays it out. Every release must open these files.

They are written here with none of graphkiln's code. Add cases, and never change one.
"""

import json
import struct
import zlib

import numpy as np
import onnx
import pytest

import graphkiln

MAGIC = bytes.fromhex("89 4B 49 4C 4E 0D 0A 1A")
OPTIONS = {"target": "cpu", "cpu": None, "winograd": True, "tf32": False}

MODEL = """<ir_version: 10, opset_import: ["": 21]>
layer (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = ["location": "data/w.bin", "offset": "4"]> {
    t = MatMul(x, w)
    y = Relu(t)
}"""
SCHEMA = b"""schema doc {
    document doc {
        field e type tensor<float>(x[2]) { indexing: attribute }
    }
    rank-profile other {}
    rank-profile scaled {
        constants { w tensor<float>(x[2]): file: constants/w.json }
        function score() { expression: sum(attribute(e) * constant(w) * query(q)) }
    }
}"""


def write_version_1(path, kind, arguments, files, *, options=OPTIONS, has_code=True):
    body = bytearray()

    def add(contents):
        body.extend(contents)
        return [32 + len(body) - len(contents), len(contents)]

    source = {"kind": kind, "arguments": arguments, "files": {name: add(x) for name, x in files.items()}}
    code = {"build": "an old one", "system": "linux", "cpu": "x86-64-v3", "span": add(b"\xcc" * 100)}
    manifest = {"source": source, "options": options, "code": code if has_code else None, "unknown": 1}
    place = add(json.dumps(manifest).encode())
    path.write_bytes(MAGIC + struct.pack("<IIQQ", 1, zlib.crc32(body), *place) + body)
    return path


@pytest.mark.parametrize(
    "details",
    [{}, {"has_code": False}, {"options": OPTIONS | {"cpu": "another", "unknown": 1}}, {"options": {}}],
)
def test_an_onnx_model_with_external_data_and_pinned_shapes(tmp_path, details):
    files = {
        "": onnx.parser.parse_model(MODEL).SerializeToString(),
        "data/w.bin": struct.pack("<5f", 0, 1, 2, 3, 4),
    }
    path = write_version_1(tmp_path / "a.kiln", "onnx", {"shapes": {"x": [2, None]}}, files, **details)
    program = graphkiln.load(path)
    assert program.inputs["x"].shape == (2, 2)
    assert program.run({"x": [[1, 2], [3, -4]]})["y"].tolist() == [[7, 10], [0, 0]]


def test_a_rank_profile(tmp_path):
    arguments = {
        "path": "schemas/doc.sd",
        "outputs": ["score"],
        "profile": "scaled",
        "inputs": {"query(q)": "tensor<float>(x[2])"},
        "batch": ["attribute(e)"],
    }
    files = {"schemas/doc.sd": SCHEMA, "constants/w.json": b'{"values": [1, 10]}'}
    program = graphkiln.load(write_version_1(tmp_path / "a.kiln", "vespa", arguments, files))
    assert program.run({"query(q)": [2, 3], "attribute(e)": [[1, 0], [1, 1]]})["score"].tolist() == [2, 32]


def test_a_ranking_expression(tmp_path):
    arguments = {"expression": "2 * a", "inputs": {"a": "double"}, "batch": []}
    assert graphkiln.load(write_version_1(tmp_path / "a.kiln", "vespa", arguments, {})).run({"a": 4}) == {
        "value": 8
    }


def test_a_file_that_is_saved_today_has_this_layout(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(weights := np.arange(5, dtype="<f4").tobytes())
    (tmp_path / "m.onnx").write_bytes(model := onnx.parser.parse_model(MODEL).SerializeToString())
    graphkiln.compile(tmp_path / "m.onnx", shapes={"x": (2, None)}).save(tmp_path / "a.kiln")
    whole = (tmp_path / "a.kiln").read_bytes()
    magic, version, checksum, start, size = struct.unpack_from("<8sIIQQ", whole)
    assert (magic, version, checksum) == (MAGIC, 1, zlib.crc32(whole[32:]))
    manifest = json.loads(whole[start:][:size])
    files = {
        name: whole[offset:][:length] for name, (offset, length) in manifest["source"].pop("files").items()
    }
    assert files == {"": model, "data/w.bin": weights}
    assert manifest["source"] == {"kind": "onnx", "arguments": {"shapes": {"x": [2, None]}}}
    assert manifest["options"].items() >= OPTIONS.items()
    assert manifest["code"].keys() == {"build", "system", "cpu", "span"}
