import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.gguf import FORMATS
from tests.onnx_models import check, node_model, run_node


@pytest.mark.parametrize("name", FORMATS)
def test_formats_decode_as_in_the_reference(target, name):
    numbers, size, _ = FORMATS[name]
    data = np.random.default_rng(0).integers(0, 256, 40 * size, np.uint8)
    proto, feeds = node_model("DequantizePacked", [data], format=name, shape=[20, 2 * numbers], opset=29)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(proto).run(None, feeds)
    check(target, proto, feeds, expected)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("gguf:iq1_s", [256], "not supported"),
        ("gguf:q4_0", [2, 16], "blocks of 32"),
        ("gguf:q4_0", [64], "bytes"),
    ],
)
def test_a_format_or_shape_that_does_not_fit_is_refused(name, shape, cause):
    with pytest.raises(ModelError, match=cause):
        run_node("ref", "DequantizePacked", [np.zeros(18, np.uint8)], format=name, shape=shape, opset=29)
