import pytest

from tests.fuzz.faults import FAULTS, SOURCE
from tests.fuzz.generator import random_case
from tests.fuzz.meanings import MEANINGS
from tests.fuzz.oracle import check, compare
from tests.fuzz.values import as_fed
from tests.onnx_models import onnxruntime_session


@pytest.mark.parametrize("seed", range(60))
def test_a_random_model_gives_the_same_results_everywhere(seed):
    check(random_case(seed), seed)


def test_subgraphs_and_containers_mean_here_what_they_mean_to_onnx_runtime():
    unconfirmed = {"If", "Loop", "Scan", "SplitToSequence", "ConcatFromSequence", "OptionalHasElement"}
    for case in map(random_case, range(1000)):
        if not (operators := {n.op_type for n in case.nodes}) & MEANINGS.keys():
            continue
        try:
            session = onnxruntime_session(case.model())
            runs = [(run, is_wild, session.run(None, feeds)) for run, is_wild, feeds in case.runs()]
        except Exception:  # it lacks some types, and wants more shapes declared than ONNX does
            continue
        for run, is_wild, results in runs:
            for name, result in zip(case.outputs, results, strict=True):
                value = case.values[name].in_run(run)
                compare(as_fed(value, is_wild), result, value, is_wild, f"{name} of {case.text()}")
        unconfirmed -= operators
        if not unconfirmed:
            break
    assert not unconfirmed


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_fault_can_still_be_planted(fault):
    for edit in fault.edits:
        assert edit.right in (SOURCE / edit.file).read_text(encoding="utf-8"), "plant this fault anew"
