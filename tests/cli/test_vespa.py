import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from graphkiln import GraphkilnError
from graphkiln.cli.vespa import app
from tests.onnx_models import parse


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def evaluate(*arguments):
    return json.loads(invoke("eval", *arguments, "--target", "ref").stdout)


def test_export_and_then_evaluate(tmp_path):
    onnx.save(
        parse("(float[n,k] q, float[n,k] d) => (y) { p = Mul(q, d) y = ReduceSum(p) }"), tmp_path / "dot.onnx"
    )
    bind = "d=[bm25(title), closeness(field, e)]"
    printed = invoke("export", tmp_path / "dot.onnx", tmp_path / "my app", "--shape", "q=1,2", "--bind", bind)
    assert "output y: function y" in printed.stdout
    np.save(tmp_path / "bm25.npy", np.array([1, 2], ">i4"))
    features = {"query(q)": {"values": [[10, 1]]}, "closeness(field, e)": 0.5}
    (tmp_path / "hit.json").write_text(json.dumps(features), encoding="utf-8-sig")
    assert evaluate(
        tmp_path / "my app/schemas/doc/dot.profile",
        *("--features", tmp_path / "hit.json", "--batch", "bm25(title)"),
        *("--input", f"bm25(title)={tmp_path / 'bm25.npy'}"),
    ) == {"first-phase": [10.5, 20.5]}


@pytest.mark.parametrize(
    "given",
    [
        ["--input", "t=tensor<float>(x[2]):[0.1, 0]"],
        ["--input", 't={"type": "tensor<float>(x[2])", "values": [0.1, 0]}'],
        ["--input", "t={{x:0}: 0.1}", "--type", "t=tensor<float>(x[2])"],
        ["--input", "t=[1e-1, 0]", "--type", "t=tensor<float>(x[2])"],
    ],
)
def test_an_expression_on_a_tensor_in_each_form(given):
    expected = {"type": "tensor<float>(x[2])", "values": [0.1, "NaN"]}
    assert evaluate("t * (t / t)", *given) == {"value": expected}


def test_a_file_name_in_capitals_is_not_taken_for_a_string(tmp_path):
    (tmp_path / "A.JSON").write_text("2.5")
    assert evaluate("a", "--input", f"a={tmp_path / 'A.JSON'}") == {"value": 2.5}


def test_numbers_and_strings():
    assert evaluate("if(kind == 'hat', $a, 0)", "--input", "kind=hat", "--input", "query(a)=+.5") == {
        "value": 0.5
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["--input", "a"], "NAME=VALUE"),
        (["--input", "a=1,5"], "a: expected a number"),
        (["--input", "a=[1, 2]"], r"a: expected double, but its values have shape \[2\]"),
        (["--input", "a=absent.npy"], "cannot read absent.npy"),
        (["--input", "a=1", "--batch", "a"], "a value for each document"),
        (["--type", "a=double"], "missing input 'a'"),
    ],
)
def test_a_bad_input(given, message):
    with pytest.raises(GraphkilnError, match=message):
        evaluate("a", *given)


@pytest.mark.parametrize(("digits", "expected"), [("1020", [16, 32]), ("FF1E", [-1, 30]), ("1E05", [30, 5])])
def test_hexadecimal_that_looks_like_a_number_or_a_word(digits, expected):
    printed = evaluate("t", "--input", f"t={digits}", "--type", "t=tensor<int8>(x[2])", "--input", "unused=[")
    assert printed["value"]["values"] == expected


def test_a_batch_of_strings_that_look_like_numbers(tmp_path):
    (tmp_path / "s.sd").write_text("""schema s {
        document s { field kind type string {} }
        rank-profile p { first-phase { expression: attribute(kind) == "7" } }
    }""")
    options = "--batch", "attribute(kind)", "--input", 'attribute(kind)=["7", "3d", "7.0"]'
    assert evaluate(tmp_path / "s.sd", *options) == {"first-phase": [1, 0, 0]}


def test_a_mapped_tensor():
    printed = evaluate("t * 2", "--input", "t=tensor(k{}):{a: 1}")
    assert printed["value"] == {"type": "tensor(k{})", "cells": [{"address": {"k": "a"}, "value": 2}]}


def test_rerank(tmp_path):
    (tmp_path / "p.profile").write_text("rank-profile p { first-phase { expression: x * query(w) } }")
    hits = [
        {"id": id, "relevance": 1 / x, "fields": {"matchfeatures": {"x": x}}}
        for id, x in (("a", 1), ("b", 2))
    ]
    (tmp_path / "hits.json").write_text(json.dumps({"root": {"children": hits}}))
    arguments = "rerank", tmp_path / "p.profile", tmp_path / "hits.json", "--input", "w=3", "--target", "ref"
    rows = [line.split() for line in invoke(*arguments).stdout.splitlines()[1:]]
    assert rows == [["1", "2", "+1", "6", "0.5", "b"], ["2", "1", "-1", "3", "1", "a"]]
    assert json.loads(invoke(*arguments, "--json").stdout.splitlines()[0])["new_score"] == 6


@pytest.mark.parametrize("text", ["[null, 1]", '{"cells": [{"address": {"x": 0}, "value": null}]}'])
def test_null_is_nan(text):
    assert evaluate("t[0]", "--input", f"t={text}", "--type", "t=tensor(x[2])") == {"value": "NaN"}
