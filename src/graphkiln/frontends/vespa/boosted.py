"""Reads the models of LightGBM and XGBoost from JSON, with the meaning that Vespa gives them.

That is not always the library's own. Vespa tests `x < threshold` where LightGBM has `<=`, takes only NaN for
a missing value, adds up the trees of all classes, and gives XGBoost no base score or link function.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.forests import Split, Trees
from graphkiln.frontends.vespa.language.parser import parse_text
from graphkiln.frontends.vespa.language.syntax import Expression, string_value
from graphkiln.frontends.vespa.values import read_json

Node = dict[str, Any]

_LINKS = {"binary": "sigmoid", "cross_entropy": "sigmoid", "gamma": "exp", "poisson": "exp", "tweedie": "exp"}


def read_boosted(library: str, path: Path) -> tuple[Trees, str | None]:
    """The trees, and the function that their sum goes through, if any."""
    read, form = READERS[library]
    try:
        return read(read_json(path), _Features(path.name))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ModelError(f"{path.name} is not {form}: {cause}") from None


class _Features(dict[str, Expression]):
    """A feature's name is ranking text, such as `bm25(title)` or the name of a function."""

    def __init__(self, file: str) -> None:
        self._file = file

    def __missing__(self, name: str) -> Expression:
        self[name] = parse_text(name, f"feature {name!r} of {self._file}")
        return self[name]


def _lightgbm(model: dict[str, Any], features: _Features) -> tuple[Trees, str | None]:
    names, roots = model["feature_names"], [tree["tree_structure"] for tree in model["tree_info"]]
    categories = dict(zip(_categorical(model, roots), model.get("pandas_categorical") or (), strict=False))
    members = {column: _category_values(listed) for column, listed in categories.items()}

    def split(node: Node) -> float | tuple[Split, list[Node]]:
        if "split_feature" not in node:
            return float(node["leaf_value"])
        column, sides = node["split_feature"], [node["left_child"], node["right_child"]]
        subject, nan_passes = features[names[column]], bool(node.get("default_left"))
        if node["decision_type"] != "==":
            return _below(subject, float(node["threshold"]), nan_passes), sides
        codes = str(node["threshold"]).split("||")
        chosen = (members[column][int(code)] if column in members else string_value(code) for code in codes)
        return Split(subject, members=tuple(chosen), nan_passes=nan_passes), sides

    objective = str(model.get("objective"))
    return _gathered(roots, split), _LINKS.get("binary" if objective.startswith("binary") else objective)


def _categorical(model: dict[str, Any], roots: list[Node]) -> list[int]:
    """The columns that the lists in "pandas_categorical" go to, in order."""
    if isinstance(infos := model.get("feature_infos"), dict):
        return [
            column for column, name in enumerate(model["feature_names"]) if infos.get(name, {}).get("values")
        ]
    return sorted({node["split_feature"] for node in _branches(roots) if node["decision_type"] == "=="})


def _branches(roots: list[Node]) -> Iterator[Node]:
    pending = list(roots)
    while pending:
        if "split_feature" in (node := pending.pop()):
            yield node
            pending += node["left_child"], node["right_child"]


def _category_values(listed: list[Any]) -> list[float]:
    """They are numbers only if all are 32-bit integers, and otherwise strings."""
    if all(type(item) is int and -(2**31) <= item < 2**31 for item in listed):
        return list(map(float, listed))
    return [string_value(item if isinstance(item, str) else json.dumps(item)) for item in listed]


def _xgboost(roots: list[Node], features: _Features) -> tuple[Trees, None]:
    def split(node: Node) -> float | tuple[Split, list[Node]]:
        if "leaf" in node:
            return float(node["leaf"])
        name, by_id = str(node["split"]), {child["nodeid"]: child for child in node["children"]}
        subject = features[f"xgboost_input_{name}" if re.fullmatch(r"\d+", name) else name]
        with np.errstate(over="ignore"):
            threshold = float(np.float32(node["split_condition"]))
        test = _below(subject, threshold, node.get("missing") == node["yes"])
        return test, [by_id.pop(node["yes"]), by_id.pop(node["no"])]

    if not isinstance(roots, list):
        raise ValueError("it is not a list of trees")
    return _gathered(roots, split), None


def _below(subject: Expression, threshold: float, nan_passes: bool) -> Split:
    if math.isnan(threshold):
        raise ValueError("a threshold is NaN")
    return Split(subject, math.nextafter(threshold, -math.inf), nan_passes=nan_passes)


def _gathered(roots: list[Node], split: Callable[[Node], float | tuple[Split, list[Node]]]) -> Trees:
    trees = Trees()
    for root in roots:
        trees.add(root, split)
    return trees


READERS: dict[str, tuple[Callable[[Any, _Features], tuple[Trees, str | None]], str]] = {
    "lightgbm": (_lightgbm, "the JSON of LightGBM's dump_model()"),
    "xgboost": (_xgboost, "the JSON of XGBoost's dump_model(dump_format='json')"),
}
