import pytest

from graphkiln.diagnostics import health, specimens
from graphkiln.errors import GraphkilnError
from graphkiln.passes import rewrite
from graphkiln.passes.pipeline import Stage
from graphkiln.targets import cpu


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    def describe_device():
        raise GraphkilnError("no driver")

    monkeypatch.setattr(health, "describe_device", describe_device)


def test_every_kind_of_kernel_agrees_and_no_gpu_is_no_failure(kiln):
    report, count = kiln("doctor").split("```")[1], len(specimens.SPECIMENS)
    assert f"cpu: {count} of {count} kinds of kernel agree with ref" in report
    assert all(fact in report for fact in ("graphkiln 0.", "llvmlite", "core(s)", "none: no driver"))


@pytest.mark.parametrize(
    ("replace", "cause"), [(lambda x: x, "differ"), (lambda x: 1 / 0, "ZeroDivisionError")]
)
def test_a_faulty_kernel_is_named_and_the_rest_are_still_checked(kiln, monkeypatch, replace, cause):
    fault = rewrite("erf")(lambda g, node: replace(node.inputs[0]))
    monkeypatch.setitem(cpu.PIPELINE.stages, "planted", Stage([[fault]]))
    monkeypatch.setattr(
        specimens, "SPECIMENS", {x: specimens.SPECIMENS[x] for x in ("elementwise", "gather")}
    )
    problems = kiln("doctor --json", status=1)["problems"]["cpu"]
    assert cause in problems["elementwise"]
    assert problems["gather"] is None
    assert f"1 of 2 kinds of kernel agree with ref\n  elementwise: {problems['elementwise']}" in kiln(
        "doctor", 1
    )
