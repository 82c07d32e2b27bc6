"""Writes docs/operators.md from the table of importers and a run of ONNX's node tests on each target."""

import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import defs, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import graphkiln
from graphkiln.frontends.onnx.registry import IMPORTERS, load_importers

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
TARGETS = ("ref", "cpu")

ROUNDING = "It expects a rounding error of 1.9e-7 where the true value is 0, with a tolerance of 1e-7."
REASONS = {
    "test_attention_4d_causal_fp16_expanded": (
        "Two values are one float16 step off. The expected softmax rounds at each step, and ours once."
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "Its divisor counts the overhang of `ceil_mode`. Ours, like ONNX Runtime's, counts only padding."
    ),
    "test_dft_inverse": ROUNDING,
    "test_dft_inverse_opset19": ROUNDING,
    "test_loop16_seq_none": "ONNX's comparison raises a `TypeError` for any sequence that holds a scalar.",
}

INTRODUCTION = """\
# Operators

`python scripts/operator_table.py` writes this page, by running the node tests of onnx {version}. The training
domain is left out, and so is Bernoulli, whose expected values are one generator's draws.

| Target | Right, of {total} | With nothing interpreted |
|---|---:|---:|
{totals}

In the tables, **Opsets** lists where each form of an operator begins; the last holds for all later opsets.
"Function" means that the operator is expanded into the function body that ONNX gives it. **ref** and **cpu**
count the operator's tests that pass. **vespa** counts those that export as ranking expressions, with every
integer input but the first made a constant. A dash means that ONNX has no test of the operator alone.
[Models](models.md) has the limits of particular operators.
"""


def operators():
    """The opsets of each (domain, operator) that a model may use."""
    load_importers()
    first = {}
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda schema: -schema.since_version):
        first[schema.domain, schema.name] = schema.since_version
    forms = {
        (schema.domain, schema.name): f"{first[schema.domain, schema.name]} (function)"
        for schema in defs.get_all_schemas()
        if schema.has_function or schema.has_context_dependent_function
    }
    for key, versions in IMPORTERS.items():
        forms[key] = ", ".join(map(str, sorted({max(since, first.get(key, 1)) for since in versions})))
    return dict(sorted(forms.items()))


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def feeds_of(test, inputs):
    return {info.name: as_value(value) for info, value in zip(test.model.graph.input, inputs, strict=False)}


def outcome(test, target):
    try:
        program = graphkiln.compile(test.model, target=target)
        for inputs, outputs in test.data_sets:
            actual = list(program.run(feeds_of(test, inputs)).values())
            Runner.assert_similar_outputs(list(map(as_value, outputs)), actual, test.rtol, test.atol)
    except (AssertionError, TypeError, graphkiln.GraphkilnError):
        return "wrong"
    return "interpreted" if program.fallbacks else "compiled"


def exports(test):
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    for name, value in list(feeds_of(test, test.data_sets[0][0]).items())[1:]:
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            model.graph.initializer.append(numpy_helper.from_array(value, name))
    with tempfile.TemporaryDirectory() as folder:
        try:
            graphkiln.vespa.export(model, folder, schema="test", check=False)
        except graphkiln.GraphkilnError:
            return False
    return True


def cells(tests, outcomes):
    if not tests:
        return ["-"] * (len(TARGETS) + 1)
    row = []
    for target in TARGETS:
        counts = Counter(outcomes[target][test.name] for test in tests)
        note = f", {counts['interpreted']} interpreted" if target != "ref" and counts["interpreted"] else ""
        row.append(f"{len(tests) - counts['wrong']} of {len(tests)}{note}")
    return [*row, str(sum(map(exports, tests)))]


def tables(tests, outcomes):
    alone, domains = defaultdict(list), defaultdict(list)
    for test in tests:
        if len(nodes := test.model.graph.node) == 1 and "_expanded" not in test.name:
            alone[nodes[0].domain, nodes[0].op_type].append(test)
    for (domain, name), opsets in operators().items():
        domains[domain].append(f"| {' | '.join([name, opsets, *cells(alone[domain, name], outcomes)])} |")
    for domain, rows in domains.items():
        yield from (f"## {domain or 'ai.onnx'}", "", f"| Operator | Opsets | {' | '.join(TARGETS)} | vespa |")
        yield from ("|---" * (len(TARGETS) + 3) + "|", *rows, "")


def main():
    warnings.simplefilter("ignore")
    tests = [
        test
        for test in load_model_tests(kind="node")
        if "bernoulli" not in test.name and not any("training" in o.domain for o in test.model.opset_import)
    ]
    outcomes = {target: {test.name: outcome(test, target) for test in tests} for target in TARGETS}
    misses, totals = defaultdict(list), []
    for target, results in outcomes.items():
        counts = Counter(results.values())
        compiled = "-" if target == "ref" else counts["compiled"]
        totals.append(f"| {target} | {len(tests) - counts['wrong']} | {compiled} |")
        for name in (name for name, result in results.items() if result == "wrong"):
            misses[name].append(target)
    lines = [INTRODUCTION.format(version=onnx.__version__, total=len(tests), totals="\n".join(totals))]
    lines += ["## Tests that fail", "", "| Test | On | Reason |", "|---|---|---|"]
    lines += [
        f"| `{name}` | {', '.join(on)} | {REASONS.get(name, '')} |" for name, on in sorted(misses.items())
    ]
    PAGE.write_text("\n".join([*lines, "", *tables(tests, outcomes)]), encoding="utf-8")
    if unexplained := sorted(misses.keys() - REASONS.keys()):
        sys.exit(f"mend these, or add them to REASONS: {', '.join(unexplained)}")


if __name__ == "__main__":
    main()
