import json
import math

import numpy as np
import pytest

import graphkiln
from graphkiln import InputError, ModelError, vespa
from tests.vespa_models import application

NAN = math.nan


def split(feature, threshold, left, right, *, default_left=False):
    left, right = (side if isinstance(side, dict) else {"leaf_value": side} for side in (left, right))
    return {
        "split_feature": feature,
        "threshold": threshold,
        "decision_type": "==" if isinstance(threshold, str) else "<=",
        "default_left": default_left,
        "left_child": left,
        "right_child": right,
    }


def lightgbm(*trees, **fields):
    listed = [{"tree_structure": tree} for tree in trees]
    return {
        "objective": "regression",
        "feature_names": ["doubled", "attribute(kind)"],
        "tree_info": listed,
    } | fields


def load(folder, model, library="lightgbm", **options):
    profile = f"""rank-profile p {{
        function doubled() {{ expression: 2 * bm25(title) }}
        first-phase {{ expression: 100 + {library}("m.json") }}
    }}"""
    files = {"schemas/doc/p.profile": profile, "models/m.json": json.dumps(model)}
    return vespa.load(application(folder, files), **{"target": "ref"} | options)


def scores(folder, model, features, library="lightgbm", target="ref"):
    program = load(folder, model, library, batch=list(features), target=target)
    return (program.run(features)["first-phase"] - 100).tolist()


def test_lightgbm_tests_below_the_threshold_and_sends_nan_the_default_way(tmp_path, target):
    model = lightgbm(split(0, 2, 1, split(0, 4, 2, 3, default_left=True)), {"leaf_value": 10})
    assert scores(tmp_path, model, {"bm25(title)": [0.5, 1, 2, NAN]}, target=target) == [11, 12, 13, 12]


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"pandas_categorical": [["hat", "shoe", "sock"]]}, ["hat", "sock", "shoe"]),
        (
            {"pandas_categorical": [[7, 8, 9]], "feature_infos": {"attribute(kind)": {"values": [0]}}},
            [7, 9, 8],
        ),
        ({"pandas_categorical": None}, ["0", "2", 0]),
    ],
)
def test_lightgbm_categories(tmp_path, fields, kinds):
    numbers = [vespa.string_value(kind) if isinstance(kind, str) else kind for kind in kinds]
    model = lightgbm(split(1, "0||2", 1, 2), split(1, "0", 10, 20, default_left=True), **fields)
    assert scores(tmp_path, model, {"attribute(kind)": [*numbers, NAN]}) == [11, 21, 22, 12]


@pytest.mark.parametrize(("objective", "expected"), [("binary sigmoid:2", 0.731059), ("gamma", math.e)])
def test_lightgbm_objectives(tmp_path, objective, expected):
    model = lightgbm(split(0, 2, 1, 2), objective=objective)
    assert scores(tmp_path, model, {"bm25(title)": [0.0]}) == pytest.approx([expected], rel=1e-5)


def test_xgboost_rounds_thresholds_and_finds_children_by_id(tmp_path):
    children = [{"nodeid": 2, "leaf": 2}, {"nodeid": 1, "leaf": 1}]
    tree = {
        "nodeid": 0,
        "split": "3",
        "split_condition": 0.1,
        "yes": 1,
        "no": 2,
        "missing": 1,
        "children": children,
    }
    features = {"xgboost_input_3": [0.1, float(np.float32(0.1)), NAN]}
    assert scores(tmp_path, [tree], features, "xgboost") == [1, 2, 1]


def test_a_score_that_the_caller_gives_is_used(tmp_path):
    model, feature = lightgbm(split(0, 2, 1, 2)), 'lightgbm("m.json")'
    program = load(tmp_path, model)
    assert list(program.inputs) == ["bm25(title)"]
    assert program.run({"bm25(title)": 0})["first-phase"] == 101
    assert program.run({feature: 5})["first-phase"] == 105
    assert program.run({feature: 6, "bm25(title)": 0})["first-phase"] == 106
    with pytest.raises(InputError, match=r"missing input 'bm25\(title\)'"):
        program.run({})
    assert scores(tmp_path, model, {feature: [3, 4]}) == [3, 4]
    assert list(load(tmp_path, model, inputs={feature: "double"}).inputs) == [feature]


def test_a_saved_program_holds_its_model(tmp_path):
    load(tmp_path / "app", lightgbm(split(0, 2, 1, 2))).save(tmp_path / "p.kiln")
    (tmp_path / "app/models/m.json").unlink()
    assert graphkiln.load(tmp_path / "p.kiln").run({"bm25(title)": 1})["first-phase"] == 102


@pytest.mark.parametrize(
    ("library", "model", "message"),
    [
        ("lightgbm", [], "m.json is not the JSON of LightGBM"),
        ("lightgbm", lightgbm(split(5, 1, 1, 2)), "m.json is not the JSON of LightGBM"),
        ("lightgbm", lightgbm(split(0, 1, 1, 2), feature_names=["a b"]), "feature 'a b' of m.json"),
        ("lightgbm", lightgbm(split(0, 1, 1, 2), feature_names=['lightgbm("m.json")']), "its own score"),
        ("xgboost", {"learner": {}}, "not a list of trees"),
    ],
)
def test_a_bad_model(tmp_path, library, model, message):
    with pytest.raises(ModelError, match=message):
        load(tmp_path, model, library)
