"""Short texts and small files that stand for vast ones."""

import lz4.frame
import pytest

from graphkiln import ModelError, vespa
from graphkiln.frontends.vespa import forests
from tests.onnx_models import model, node, tensor
from tests.tree_models import forest
from tests.vespa_models import application, evaluate


def generators(count, size):
    body = "+".join(f"x{i}" for i in range(count))
    return "".join(f"sum(tensor(x{i}[{size}])(" for i in range(count)) + body + "))" * count


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("1" + "+1" * 100_001, "100000 operators in a row"),
        ("a{x:" * 50_001, "nested more than 50000 deep"),
        (generators(70, 2), r"limit of 2\^40 cells"),
        (generators(200, 1), "limit of 128 indices"),
        ('"' + '\\"' * 200_000, "unexpected"),
    ],
    ids=["chain", "braces", "cells", "indices", "quotes"],
)
def test_an_expression_past_a_limit(expression, message):
    with pytest.raises(ModelError, match=message):
        vespa.type_of(expression)


def test_conditions_inside_conditions_are_not_printed_at_every_level(monkeypatch):
    printed, original = [], forests.feature_name
    monkeypatch.setattr(forests, "feature_name", lambda node: printed.append(node) or original(node))
    assert evaluate("if(" * 301 + "a" + " < 1, 1, 0)" * 301, a=0) == 1
    assert len(printed) < 20


def test_a_packed_constant_unpacks_to_no_more_than_its_type_needs(tmp_path):
    files = {
        "p.profile": "rank-profile p { constants { c tensor(x[2]): file: c.json.lz4 } }",
        "c.json.lz4": lz4.frame.compress(b"[1, 2]" + b" " * 2**22),
    }
    with pytest.raises(ModelError, match=r"c\.json\.lz4 .* unpacks to more than the limit"):
        vespa.load(application(tmp_path, files), ["constant(c)"])


def test_a_profile_has_a_limit_on_its_ancestors(tmp_path):
    heirs = "\n".join(f"rank-profile p{i + 1} inherits p{i} {{}}" for i in range(257))
    text = f"schema s {{ rank-profile p0 {{ first-phase {{ expression: 1 }} }}\n{heirs} }}"
    path = application(tmp_path, {"s.sd": text})
    assert vespa.load(path, profile="p256", target="ref").run({}) == {"first-phase": 1}
    with pytest.raises(ModelError, match="limit of 256 ancestors"):
        vespa.load(path, profile="p257")


def test_trees_are_not_written_out_for_a_vast_batch(tmp_path):
    trees = node("TreeEnsembleRegressor", "x", "y", n_targets=1, **forest("target", 2))
    with pytest.raises(ModelError, match=r"TreeEnsembleRegressor 'y'.*limit of 10000 scores"):
        vespa.export(model([trees], {"x": tensor("f", [2**31, 5])}, ["y"]), tmp_path)
