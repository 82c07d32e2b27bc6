"""Pickles as the first release wrote them, built with none of graphkiln's code. Every release opens them."""

import pickle
import pickletools
import struct

import onnx
import pytest

import graphkiln
from tests.runtime.test_saved_format import write_version_1

NEGATION = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
SOURCES = {
    "onnx": ({"shapes": None}, {"": onnx.parser.parse_model(NEGATION).SerializeToString()}),
    "vespa": ({"expression": "-x", "inputs": {"x": "tensor<float>(n[2])"}, "batch": []}, {}),
}


def released_pickle(saved: bytes, threads: bytes) -> bytes:
    """A call of `graphkiln.recipes._unpickle` on a `.kiln` file's bytes and a number of threads."""
    function = b"\x8c\x11graphkiln.recipes\x8c\x09_unpickle" + pickle.STACK_GLOBAL
    arguments = pickle.BINBYTES + struct.pack("<I", len(saved)) + saved + threads + pickle.TUPLE2
    return pickle.PROTO + b"\x04" + function + arguments + pickle.REDUCE + pickle.STOP


@pytest.mark.parametrize("threads", [pickle.NONE, pickle.BININT1 + b"\x02"])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_released_pickle_opens_and_can_be_pickled_again(tmp_path, kind, threads):
    saved = write_version_1(tmp_path / "a.kiln", kind, *SOURCES[kind]).read_bytes()
    program = pickle.loads(released_pickle(saved, threads))
    for each in program, pickle.loads(pickle.dumps(program)):
        assert [y.tolist() for y in each.run({"x": [1, -2]}).values()] == [[-1, 2]]


def test_a_new_pickle_names_the_same_function():
    pickled = pickle.dumps(graphkiln.vespa.compile("2 * a", {"a": "double"}, target="ref"))
    names = [argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)]
    assert names == ["graphkiln.recipes", "_unpickle"]
