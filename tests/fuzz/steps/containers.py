"""Sequences and optionals: made and read in the model, fed to it, and passed through subgraphs."""

import numpy as np
from onnx import helper

from tests.fuzz.choices import step
from tests.fuzz.evaluation import RUNS
from tests.fuzz.peer import need
from tests.fuzz.steps.arithmetic import unary
from tests.fuzz.steps.control import flags, trip_counts
from tests.fuzz.subgraphs import COUNTER, grown, subgraph
from tests.fuzz.values import Container, joined
from tests.onnx_models import graph, node, tensor

# No opset up to 23 lets a container hold bfloat16.
_HELD = ["float32"] * 6 + ["float64", "float16", "int8", "uint16", "int32", "int64", "bool"]


def _sequence(g, x):
    match g.randrange(5):
        case 0:
            twins = [g.twin(x) for _ in range(3)]
            lengths = enumerate(g.sample([1, 2, 3], RUNS))
            return g.case.named(Container([[y.in_run(run) for y in twins[:n]] for run, n in lengths]))
        case 1:
            return g.add("SequenceConstruct", x, *(g.choice([x, g.twin(x)]) for _ in range(g.randrange(3))))
        case 2:
            return _gathered_by_loop(g, x)
    axis = g.axis(x)
    cuts = g.case.value([np.array([y.shape[axis] // 2, (y.shape[axis] + 1) // 2]) for y in x.arrays])
    split = g.choice([None, 2, 7, cuts])
    # ONNX ignores `keepdims` beside a split, and ONNX Runtime does not.
    return g.add("SplitToSequence", x, split, axis=axis, keepdims=int(split is not None or g.flag()))


def _gathered_by_loop(g, x):
    def body(_, go, items, old):
        new = g.add("Concat", old, x, axis=g.axis(x)) if g.chance(0.3) else unary(g, old)
        need(new.dtype == x.dtype)
        return [go, g.add("SequenceInsert", items, new), new]

    need(g.case.opset >= 13)
    empty = g.add("SequenceEmpty", dtype=helper.np_dtype_to_tensor_dtype(x.dtype))
    inside = subgraph(g, body, *COUNTER, empty, x)
    return g.add("Loop", trip_counts(g), True, empty, x, body=inside, outputs=2)[0]


def _position(g, items):
    if g.flag():
        return g.choice([0, -1])
    return g.case.value([np.array(g.randrange(-len(run), len(run))) for run in items.runs])


def _edited(g, items):
    first = g.add("SequenceAt", items, _position(g, items))
    match g.randrange(5):
        case 0:
            return g.add("SequenceErase", items, g.choice([None, _position(g, items)]))
        case 1:
            need(len({y.arrays[0].shape for y in items.runs[0]}) == 1)
            body = subgraph(g, lambda item: [grown(g, item, 1)], joined([run[0] for run in items.runs]))
            return g.add("SequenceMap", items, body=body)
        case 2:
            need(g.case.opset >= 13)
            longer = subgraph(g, lambda: [g.add("SequenceInsert", items, first)])
            single = subgraph(g, lambda: [g.add("SequenceConstruct", first)])
            return g.add("If", flags(g), then_branch=longer, else_branch=single)
    return g.add("SequenceInsert", items, g.twin(first), g.choice([None, _position(g, items)]))


@step(3)
def pass_through_sequence(g, x):
    need(g.case.opset >= 11)
    items = _sequence(g, g.suited(x, types=_HELD))
    for _ in range(g.choice([0, 1, 1, 2])):
        items = _edited(g, items)
        need(
            all(items.runs) and len({y.rank for y in items.items}) == 1 and items.items[0].dtype.name in _HELD
        )
    match g.randrange(6):
        case 0:
            return g.add("SequenceAt", items, g.add("Sub", g.add("SequenceLength", items), 1))
        case 1 | 2:
            return g.add("SequenceAt", items, _position(g, items))
    new_axis = g.flag()
    need(rank := items.items[0].rank + new_axis)
    return g.add("ConcatFromSequence", items, axis=g.randrange(-rank, rank), new_axis=new_axis)


@step()
def pass_through_optional(g, x):
    need(g.case.opset >= 16)
    x = g.suited(x, types=_HELD)
    is_given = flags(g)
    if g.flag():
        twin = g.twin(x)
        runs = [(twin.in_run(run),) if flag else () for run, flag in enumerate(is_given.arrays)]
        optional = g.case.named(Container(runs))
    else:
        full = subgraph(g, lambda: [g.add("Optional", x)])
        empty = subgraph(g, lambda: [g.add("Optional", type=tensor(x.dtype, [None] * x.rank))])
        optional = g.add("If", is_given, then_branch=full, else_branch=empty)
    name = f"element{len(g.case.values)}"
    element = graph([node("OptionalGetElement", [optional.name], [name])], {}, [name])
    fallback = subgraph(g, lambda: [x])
    return g.add("If", g.add("OptionalHasElement", optional), then_branch=element, else_branch=fallback)
