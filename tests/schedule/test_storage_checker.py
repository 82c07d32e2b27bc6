"""The checker of memory plans, handed plans that are wrong."""

from unittest import mock

import pytest

from graphkiln import GraphkilnError
from graphkiln.frontends.onnx.operators.loops import repeat
from graphkiln.ir import DType, Symbol
from graphkiln.ops import recur
from graphkiln.schedule import liveness
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.steps import Branch, Kernel, Map, Repeat, Schedule, Spread, Swap, Tasks
from graphkiln.schedule.storage import Storage
from graphkiln.schedule.storage_checker import check_storage
from graphkiln.targets.gpu import device_schedules
from tests.graphs import agrees, compiled, module_of, normal

N, INDEX = Symbol("n"), Symbol("index", late=True)
X, Y, A, B, C = (Buffer(DType.FLOAT32, (4,)) for _ in range(5))
OPEN, LATE = Buffer(DType.FLOAT32, (N,)), Buffer(DType.FLOAT32, (INDEX,))


def copy(source, result):
    return Kernel(Map(), (Formula.of(source),), (Formula.of(result),), ("Neg 'it'",))


def copy_part(source, result):
    return Kernel(Map(), *((Formula.of(x).item(INDEX),) for x in (source, result)), ())


def loop(*steps):
    return Repeat(INDEX, N, list(steps))


def spread(*groups):
    return Spread([Tasks(INDEX, 4, steps) for steps in groups], ())


def check(steps, planned=(), growing=(), private=()):
    owned = {step: list(private) for step in steps if isinstance(step, Spread)}
    check_storage(Schedule([X], [Y], steps), Storage(list(planned), list(growing), owned))


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([copy(X, A), copy(X, B), copy(A, Y), copy(B, Y)], id="overlapping"),
        pytest.param([copy(X, A), copy(A, B), copy(B, Y)], id="operand and result"),
        pytest.param([copy_part(X, A), copy(X, B), copy_part(X, A), copy(A, Y)], id="written in parts"),
        pytest.param([copy(X, A), loop(copy(A, Y), copy(X, B), copy(B, Y))], id="read by the next trip"),
        pytest.param([loop(copy(X, B), copy(B, Y), copy_part(X, A)), copy(A, Y)], id="stacked over trips"),
        pytest.param([copy(X, A), loop(loop(copy(A, Y)), loop(copy(X, B)))], id="nested"),
        pytest.param([copy(X, A), Branch(N, [], [copy(X, B)]), copy(A, Y)], id="in one branch"),
        pytest.param([spread([copy_part(X, A), copy_part(A, Y)], [copy_part(X, B)])], id="in two groups"),
    ],
)
def test_buffers_that_are_alive_together_may_not_share_a_slot(steps):
    check(steps, [[A], [B]])
    for kind in "planned", "growing":
        with pytest.raises(GraphkilnError, match="shares its memory"):
            check(steps, **{kind: [[A, B]]})


def test_buffers_may_take_turns():
    turns = [copy(X, A), copy(A, C), copy(C, B), copy(B, Y)]
    for steps in turns, [loop(*turns)], [Branch(N, [copy(X, A), copy(A, Y)], [copy(X, B), copy(B, Y)])]:
        check(steps, [[A, B], [C]])
        with pytest.raises(GraphkilnError, match="has no place"):
            check(steps, [[A], [C]])


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([copy(A, Y)], id="never"),
        pytest.param([copy(A, A), copy(A, Y)], id="by its reader"),
        pytest.param([copy(X, A)], id="an output"),
        pytest.param([loop(copy(A, Y), copy(X, A))], id="later in the trip"),
        pytest.param([Branch(N, [copy(X, A)], []), copy(A, Y)], id="in one branch"),
        pytest.param([Branch(N, [copy(X, A), copy(A, Y)], [copy(A, Y)])], id="in the other branch"),
        pytest.param([spread([copy_part(X, A)], [copy_part(A, Y)])], id="in another group"),
    ],
)
def test_nothing_is_read_before_it_is_written(steps):
    with pytest.raises(GraphkilnError, match="read before it is written"):
        check(steps, [[A]])


@pytest.mark.parametrize(
    ("steps", "plan", "problem"),
    [
        ([spread([copy_part(X, OPEN)])], {"private": [OPEN]}, "not bounded"),
        ([spread([copy(X, A)]), copy(A, Y)], {"private": [A]}, "outside its task"),
        ([spread([copy(X, A), copy_part(A, Y)])], {"planned": [[A]]}, "by several threads"),
        ([copy(X, LATE)], {"planned": [[LATE]]}, "before its size is known"),
        ([copy(X, A)], {"planned": [[A]], "growing": [[A]]}, "two places"),
        ([copy(X, Y), copy(Y, X)], {}, "Neg 'it': .* is an input or a constant"),
        ([copy(X, B), Swap(A, B)], {"planned": [[A], [B]]}, "no block of its own"),
        ([copy(X, B), Swap(A, B)], {"growing": [[A, C], [B]]}, "no block of its own"),
    ],
)
def test_a_buffer_in_the_wrong_place(steps, plan, problem):
    with pytest.raises(GraphkilnError, match=problem):
        check(steps, **plan)


def last_state_only(g, state, steps):
    def cell(h, x):
        return [g.apply("tanh", h @ g.constant(normal(8, 8) / 4) + x)] * 2

    def trip(counter, h):
        return [g.constant(True), *recur(g, cell, [h], [steps])]

    return repeat(g, g.constant(2), trip, [state])[0]


@pytest.mark.parametrize("batch", ["n", 1])
def test_a_stacked_result_that_nothing_reads_is_not_private(batch):
    agrees(last_state_only, (batch, 8), ("t", batch, 8), sizes=[{"t": 300, "n": 20}])


def test_an_unsafe_plan_never_becomes_code():
    module = module_of(last_state_only, ("n", 8), ("t", "n", 8))
    with mock.patch.object(liveness, "_is_bounded", lambda buffer: True):
        with pytest.raises(GraphkilnError, match="not bounded"):
            compiled(module)
        with pytest.raises(GraphkilnError, match="not bounded"):
            liveness.plan_storage(*device_schedules(module))
