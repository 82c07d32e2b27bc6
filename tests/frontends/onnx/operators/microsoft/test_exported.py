"""ONNX Runtime's own operators that exporters write, each against ONNX Runtime."""

import numpy as np
import pytest

from graphkiln.errors import GraphkilnError
from tests.onnx_models import array, check_node, const, node_model, onnxruntime_outputs, random, run_node

MICROSOFT = {"domain": "com.microsoft"}
TEXTS = array(["Hot clay, hot kiln.", "", "a  bb\nccc", "größe 窯 éé", "ab abc abcd"])


def check_compiled(target, operator, inputs, **attributes):
    program = check_node(target, operator, inputs, **{"dynamic": True} | MICROSOFT | attributes)
    assert target == "ref" or not program.fallbacks


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\pL+", "mincharnum": 2},
        {"tokenexp": "a|ab|abc"},
        {"tokenexp": r"\b\w*\b", "mincharnum": 3},
        {"tokenexp": "."},
        {"tokenexp": "nowhere"},
        {"separators": [""]},
        {"separators": [" ", r"\.", ",", "\n"]},
        {"separators": [r"\s+", "^a|b$"], "mincharnum": 2},
    ],
)
def test_tokenizer(attributes, mark):
    attributes = {"mark": mark, "mincharnum": 1, "pad_value": "#"} | MICROSOFT | attributes
    for texts in (TEXTS, TEXTS[:4].reshape(2, 2)):
        check_node("ref", "Tokenizer", [texts], dynamic=True, **attributes)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        (np.int32, {}),
        (np.uint32, {"seed": 2**32 - 1}),
        (np.int64, {"positive": 0}),
        (np.float32, {"seed": -7}),
        (np.float64, {"seed": 42, "positive": 0}),
    ],
)
def test_murmur_hash_of_numbers(target, dtype, attributes):
    check_compiled(
        target, "MurmurHash3", [(random(3, 7, dtype=np.int64) * 3**35).astype(dtype)], **attributes
    )


@pytest.mark.parametrize("positive", [0, 1])
def test_murmur_hash_of_strings(target, positive):
    texts = np.append(TEXTS, ["a", "ab", "abc", "abcd"])
    check_node(target, "MurmurHash3", [texts], seed=5, positive=positive, **MICROSOFT)


@pytest.mark.parametrize(
    ("features", "dtype", "metric"), [(3, np.float32, "euclidean"), (20, np.float64, "sqeuclidean")]
)
def test_distances(target, features, dtype, metric):
    inputs = [random(5, features, dtype=dtype), const(random(9, features, dtype=dtype))]
    check_compiled(target, "CDist", inputs, metric=metric)


def test_a_point_is_at_no_distance_from_itself(target):
    points = random(9, 20) * 100
    (distances,) = run_node(target, "CDist", [points, const(points)], metric="euclidean", **MICROSOFT)
    assert (distances.diagonal() < 1e-3 * distances.max()).all()


PACKED, ABSMAX = np.random.default_rng(0).integers(0, 256, 53, np.uint8), abs(random(7))
BNB4 = {"K": 21, "N": 5, "block_size": 16, "quant_type": 0}


@pytest.mark.parametrize(("quant_type", "given"), [(0, const), (1, const), (1, array)])
def test_matmul_with_bitsandbytes_weights(target, quant_type, given):
    inputs = [random(2, 3, 21), given(PACKED), given(ABSMAX)]
    check_compiled(target, "MatMulBnb4", inputs, **BNB4 | {"quant_type": quant_type})


def test_bitsandbytes_weights_may_be_left_untransposed():
    """ONNX Runtime's CPU provider gets this wrong, so it gives only the weights."""
    weights, x = [const(PACKED), const(ABSMAX)], random(3, 5)
    proto, feeds = node_model("MatMulBnb4", [np.eye(21, dtype=np.float32), *weights], **BNB4, **MICROSOFT)
    expected = x @ onnxruntime_outputs(proto, feeds)[0].T
    check_node("ref", "MatMulBnb4", [x, *weights], expected, transB=0, **BNB4, **MICROSOFT)


@pytest.mark.parametrize("x", [random(2, 3, 5, 5, dtype=np.float64), np.float32([[0, 2], [4, 0]])])
def test_inverse(target, x):
    check_compiled(target, "Inverse", [x])


@pytest.mark.parametrize(("mode", "size"), [("bilinear", [4, 7]), ("nearest", [3, 1])])
def test_crop_and_resize(target, mode, size):
    boxes = np.float32([[0, 0, 1, 1], [0.9, 0.7, 0.1, 0.2], [-0.3, 0.4, 0.6, 1.3], [np.nan, 0, 1, 1]])
    inputs = [random(2, 3, 6, 9), boxes, np.int32([0, 1, 1, 0]), np.int32(size)]
    check_compiled(target, "CropAndResize", inputs, mode=mode, extrapolation_value=7.0)


@pytest.mark.parametrize("size", [1, 3, 9])
def test_repeated_ngrams_are_blocked(target, size):
    tokens = np.array([[1, 2, 3, 1, 2, 4, 1, 2], [0, 0, 0, 5, 4, 3, 0, 0]])
    scores = random(2, 6)
    scores[:, 3] = np.nan
    check_compiled(target, "NGramRepeatBlock", [tokens, scores], ngram_size=size)


@pytest.mark.parametrize("costs", [random(1, 5, 9), random(8, 3).round(), random(1, 1)])
def test_dynamic_time_warping(target, costs):
    check_compiled(target, "DynamicTimeWarping", [costs])


IMAGE, WEIGHTS = random(1, 2, 4, 5), const(random(2, 3, 3, 3))


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("GatherND", [IMAGE, np.int32([[0, 1], [0, 0]])], {}),
        ("Pad", [random(3, 4), const([[0, 2, 1, -1]]), const([5.0])], {}),
        ("Pad", [random(3, 4), const([0, 2, 1, 1])], {"mode": "reflect"}),
        ("Trilu", [IMAGE, const(-1)], {"upper": 0}),
        ("ExpandDims", [IMAGE, const(-2, np.int32)], {}),
        ("Range", [np.int16([2]), np.int16([7])], {}),
        ("Range", [np.float32(2), np.float32(-1), np.float32(-0.7)], {}),
        ("Unique", [np.float32([2, 1, 1, 3, 4, 3])], {"outputs": 3}),
        ("MatMulInteger16", [random(2, 3, 9, dtype=np.int16) * 999, random(9, 4, dtype=np.int16) * 99], {}),
        ("UnfoldTensor", [IMAGE], {"size": 2, "dim": 2, "step": 2}),
        ("UnfoldTensor", [IMAGE], {"size": 3}),
        (
            "ConvTransposeWithDynamicPads",
            [IMAGE, WEIGHTS, np.array([1, 0, 2, 1]), const(random(3))],
            {"strides": [2, 2], "output_padding": [1, 1]},
        ),
    ],
)
def test_near_copies_of_standard_operators(target, operator, inputs, attributes):
    check_compiled(target, operator, inputs, **attributes)


TOKENIZER = {"mark": 0, "mincharnum": 1, "pad_value": ""}


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "cause"),
    [
        ("Tokenizer", [TEXTS], TOKENIZER, "separators or a tokenexp"),
        ("Tokenizer", [TEXTS], TOKENIZER | {"tokenexp": "(a"}, "pattern"),
        ("MurmurHash3", [np.int8([1])], {}, "32 or 64 bits"),
        ("CDist", [random(2, 3), random(2, 4)], {}, "widths"),
        ("MatMulBnb4", [random(1, 21), const(PACKED[1:]), const(ABSMAX)], BNB4, "53 bytes"),
        ("Inverse", [random(2, 3)], {}, "sides"),
        ("CropAndResize", [IMAGE, random(1, 4), np.int32([1]), np.int32([2, 2])], {}, "batch index"),
        ("NGramRepeatBlock", [np.array([[9, 9]]), random(1, 4)], {"ngram_size": 2}, "a token is 9"),
        ("UnfoldTensor", [IMAGE], {"size": 6}, "does not fit"),
    ],
)
def test_the_cause_of_a_refusal_is_named(operator, inputs, attributes, cause):
    with pytest.raises(GraphkilnError, match=cause):
        run_node("ref", operator, inputs, **attributes, **MICROSOFT)
