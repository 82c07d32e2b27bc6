import json
import math
from unittest.mock import Mock

import pytest

from graphkiln import InputError, vespa
from graphkiln.vespa.reranking import scoring
from tests.vespa_models import application

SCHEMA = """schema doc {
    document doc {
        field kind type string { indexing: attribute | summary }
        field price type double { indexing: attribute | summary }
        field tags type array<string> { indexing: attribute | summary }
        field terms type tensor<float>(t{}) { indexing: attribute }
        field bits type tensor<int8>(x[2]) { indexing: attribute }
    }
    rank-profile base {
        inputs {
            query(boost) int: 1
            query(kind) string: "7"
            query(terms) tensor<float>(t{})
        }
        function text() { expression: bm25(title) + bm25(body) }
        function overlap() { expression: query(terms) * attribute(terms) }
        first-phase { expression: text * query(boost) }
        second-phase { rerank-count: 2 }
    }
    rank-profile p inherits base { PHASES }
}"""


def result(*logged):
    hits = [
        {"id": "abcdefgh"[index], "relevance": 10 - index, "fields": {"matchfeatures": features}}
        for index, features in enumerate(logged)
    ]
    return {"root": {"children": hits}}


def rerank(folder, phases, logged, *arguments, **options):
    path = application(folder, {"schemas/doc.sd": SCHEMA.replace("PHASES", phases)})
    return vespa.rerank(path, logged, *arguments, **{"name": "p", "target": "ref"} | options)


def ranking(*arguments, **options):
    return [(hit.id, hit.new_score) for hit in rerank(*arguments, **options)]


def test_a_logged_function_needs_no_inputs_and_unused_values_are_ignored(tmp_path, target):
    logged = result({"text": 1, "no such ( name": 0}, {"rankingExpression(text)": 3, "overlap": [{}]})
    assert rerank(tmp_path, "", logged, {"boost": 2, "hits": "many"}, target=target) == [
        vespa.Hit(0, "b", old_place=2, old_score=9, new_place=1, new_score=6),
        vespa.Hit(0, "a", old_place=1, old_score=10, new_place=2, new_score=2),
    ]


def test_a_function_is_computed_on_request_or_if_a_hit_lacks_it(tmp_path):
    parts = {"bm25(title)": 1, "bm25( body )": 2}
    assert ranking(tmp_path, "", result(parts | {"text": 9}), recompute=["text"]) == [("a", 3)]
    assert ranking(tmp_path, "", result(parts | {"text": 9}, parts)) == [("a", 3), ("b", 3)]


def test_hits_past_the_rerank_count_are_scaled_to_stay_below(tmp_path):
    logged = result({"text": 10}, {"text": 30, "x": 1}, {"text": 20, "x": 3})
    assert ranking(tmp_path, "second-phase { expression: x }", logged) == [("c", 3), ("b", 1), ("a", -1)]


def test_a_global_phase_normalises_the_best_hits_by_their_score_so_far(tmp_path):
    phases = """second-phase { expression: firstPhase + 100 }
        global-phase {
            rerank-count: 3
            expression: 1000 * (1 + normalize_linear(x)) + relevanceScore
        }"""
    logged = result(*({"text": 4 - index, "x": x} for index, x in enumerate([0, None, 4, 8])))
    *scored, (last, score) = ranking(tmp_path, phases, logged)
    assert scored == [("c", 2002), ("a", 1104), ("d", 1)]
    assert last == "b" and math.isnan(score)


def test_the_logged_first_phase_is_a_last_resort(tmp_path):
    assert ranking(tmp_path, "", result({"firstPhase": 7, "text": 1})) == [("a", 1)]
    assert ranking(tmp_path, "", result({"firstPhase": 7})) == [("a", 7)]


def test_a_misspelt_function_to_recompute_is_refused(tmp_path):
    with pytest.raises(InputError, match="no function 'txet' to recompute"):
        rerank(tmp_path, "", result({"text": 1}), recompute=["txet"])


def test_results_that_differ_in_unread_values_share_their_code(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "program_for", compiler := Mock(wraps=scoring.program_for))
    logged = [result({"text": number, f"unread{number}": 0}) for number in range(3)]
    assert ranking(tmp_path, "", logged) == [("a", 0), ("a", 1), ("a", 2)]
    assert compiler.call_count == 1


def test_a_drop_limit(tmp_path):
    hits = rerank(tmp_path, "first-phase { rank-score-drop-limit: 1 }", result({"text": 1}, {"text": 2}))
    assert [(hit.id, hit.new_place) for hit in hits] == [("b", 1), ("a", None)]


def test_tensors_strings_and_fields(tmp_path):
    phases = """first-phase { expression {
        sum(overlap) + sum(attribute(bits)) + 100 * (attribute(kind) == "hat")
        + 1000 * tensorFromLabels(attribute(tags)){sale}
    } }"""
    logged = result({"attribute(terms)": {"type": "tensor<float>(t{})", "cells": {"x": 2, "y": 5}}})
    logged["root"]["children"][0]["fields"] |= {"kind": "hat", "tags": ["sale"], "bits": "1020"}
    logged["root"]["children"].append({"id": "group:root:0", "children": []})
    assert ranking(tmp_path, phases, logged, {"input.query(terms)": {"x": 3}}) == [("a", 1154)]
    logged["root"]["children"][0]["fields"]["summaryfeatures"] = {"overlap": {"x": 1}}
    assert ranking(tmp_path, phases, logged) == [("a", 1149)]


def test_the_schema_tells_a_string_from_a_number_in_quotes(tmp_path):
    logged = result({})
    logged["root"]["children"][0]["fields"] |= {"kind": "7", "price": "2.5"}
    phases = "first-phase { expression: attribute(price) + (attribute(kind) == query(kind)) }"
    queries = {}, {"kind": "7"}, {"kind": "'7'"}, {"kind": "7.0"}
    assert [ranking(tmp_path, phases, logged, query)[0][1] for query in queries] == [3.5, 3.5, 3.5, 2.5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_with_a_query_for_each(tmp_path, encoding):
    lines = map(json.dumps, [result({"text": 1}), {"root": {}}, result({"text": 2})])
    (tmp_path / "log.jsonl").write_text("\r\n\r\n".join(lines), encoding)
    hits = rerank(tmp_path, "", tmp_path / "log.jsonl", [{"query(boost)": 5}, {}, {}])
    assert [(hit.result, hit.new_score) for hit in hits] == [(0, 5), (2, 2)]


@pytest.mark.parametrize(
    ("phases", "logged", "message"),
    [
        ("", result({"text": 1}, {}), r"first-phase needs text, which hit 2 \(b\) of the result lacks"),
        (
            "",
            [result({"text": 1}), result({"bm25(title)": 1})],
            r"bm25\(body\), which hit 1 \(a\) of result 2",
        ),
        ("", result({"text": "n/a"}), r"text of hit 1 \(a\).* expected a number"),
        ("first-phase { expression: sum(overlap) }", result({}), r"needs query\(terms\)"),
        ("", {"hits": []}, "not a result from Vespa"),
        ("", {"root": {"errors": [{"summary": "Timed out"}]}}, "Timed out"),
    ],
)
def test_a_bad_result(tmp_path, phases, logged, message):
    with pytest.raises(InputError, match=message):
        rerank(tmp_path, phases, logged)
