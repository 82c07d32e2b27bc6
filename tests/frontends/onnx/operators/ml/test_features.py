"""Scalers, encoders and maps."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, helper

from graphkiln.errors import InputError, ModelError
from tests.onnx_models import array, check, check_node, const, model, node, random, run_node, tensor

ML = "ai.onnx.ml"
check_ml = partial(check_node, domain=ML)
X = np.vstack([random(4, 3), np.zeros((1, 3), np.float32)])
WORDS = array([["b", "z"], ["a", ""]])


@pytest.mark.parametrize("x", [X, X.astype(np.float64), random(2, 3, dtype=np.int64)])
def test_scaler(target, x):
    check_ml(target, "Scaler", [x], offset=[1.0, 2.0, -3.0], scale=[0.5, 3.0, 1.0])


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(target, norm):
    check_ml(target, "Normalizer", [X], norm=norm)


def test_binarizer(target):
    check_ml(target, "Binarizer", [X], threshold=0.25)
    check_ml(target, "Binarizer", [array([-2, -1, 0])], array([0, 1, 1]), threshold=-1.5)


def test_imputer(target):
    gaps = np.where(X > 0.3, np.nan, X)
    check_ml(target, "Imputer", [gaps], imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=np.nan)
    check_ml(target, "Imputer", [array([[0, 5], [5, 1]])], imputed_value_int64s=[9], replaced_value_int64=5)


@pytest.mark.parametrize("x", [X, X[0], random(2, 2, 3)])
def test_array_feature_extractor(target, x):
    check_ml(target, "ArrayFeatureExtractor", [x, const([[2], [0], [0]])])


def test_feature_vectorizer_cuts_and_fills(target):
    check_ml(target, "FeatureVectorizer", [X, X + 1, X + 2], inputdimensions=[3, 2, 5])


@pytest.mark.parametrize("count", [1, 2, 7, 100])
def test_numbers_are_looked_up(target, count):
    keys = (np.random.default_rng(0).permutation(2 * count)[:count] - 3).tolist()
    x = np.arange(-5, 2 * count)
    check_ml(
        target, "LabelEncoder", [x], keys_int64s=keys, values_floats=random(count).tolist(), default_float=9.0
    )


def test_nan_is_a_key_and_the_last_of_equal_keys_wins(target):
    x, keys = array([np.nan, 1.5, -0.0, np.inf, 7]), [1.5, np.nan, 0.0, 1.5, np.inf]
    expected = array([1, 3, 2, 4, -1])
    check_ml(target, "LabelEncoder", [x], expected, keys_floats=keys, values_int64s=[0, 1, 2, 3, 4])


def test_tables_given_as_tensors(target):
    tables = {"keys_tensor": array([0.1, 2], np.float64), "values_tensor": array([5, 6], np.int16)}
    x, default = array([2, 0.1, np.float32(0.1)], np.float64), array([-7], np.int16)
    check_ml(
        target,
        "LabelEncoder",
        [x],
        array([6, 5, -7], np.int16),
        default_tensor=default,
        opset={ML: 4},
        **tables,
    )


@pytest.mark.parametrize("x", [WORDS, array([1, 5, 0, -1])])
def test_between_strings_and_integers(target, x):
    defaults = {"default_int64": -9, "default_string": "?"}
    check_ml(target, "LabelEncoder", [x], classes_strings=["a", "b"], opset={ML: 1}, **defaults)
    check_ml(target, "CategoryMapper", [x], cats_strings=["a", "b"], cats_int64s=[5, 0], **defaults)


def test_one_hot_encoder(target):
    check_ml(target, "OneHotEncoder", [WORDS], cats_strings=["a", "b", "c"])
    check_ml(target, "OneHotEncoder", [array([[4.7], [2], [3]])], cats_int64s=[4, 2])
    check_ml(target, "OneHotEncoder", [array([-1, 0, 2, 3])], cats_int64s=[0, 1, 2])
    check_ml(target, "OneHotEncoder", [array([4, 2])], cats_int64s=[4, 2], zeros=0)
    with pytest.raises(InputError, match="1 of the input's elements are in no known category"):
        run_node(target, "OneHotEncoder", [array([4, 3])], domain=ML, cats_int64s=[4, 2], zeros=0)


def test_keys_of_the_wrong_kind_are_refused():
    with pytest.raises(ModelError, match="its keys are int64, but its input is string"):
        run_node("ref", "LabelEncoder", [WORDS], domain=ML, keys_int64s=[1], values_int64s=[2])


@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [4, 1, 2]}, {"classlabels_strings": ["c", "a", "b"]}]
)
def test_zip_map(target, labels):
    check_ml(target, "ZipMap", [X], **labels)


def from_map(operator, key, **attributes):
    declared = helper.make_map_type_proto(key, tensor(np.float32, []))
    return model([node(operator, "x", "y", domain=ML, **attributes)], {"x": declared}, ["y"])


def test_dict_vectorizer(target):
    proto = from_map("DictVectorizer", TensorProto.STRING, string_vocabulary=["a", "c", "b"])
    check(target, proto, {"x": {"b": 4.0, "a": 8.0, "z": 1.0}}, array([[8.0, 0, 4]]))


def test_cast_map(target):
    feeds = {"x": {3: 1.5, 1: -2.5}}
    check(target, from_map("CastMap", TensorProto.INT64), feeds, array([[-2.5, 1.5]]))
    sparse = from_map("CastMap", TensorProto.INT64, map_form="SPARSE", max_map=5, cast_to="TO_INT64")
    check(target, sparse, feeds, array([[0, -2, 0, 1, 0]]))
