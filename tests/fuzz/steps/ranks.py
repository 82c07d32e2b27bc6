"""Loops as exporters write them, in which a rank or an axis is known only on each trip."""

from tests.fuzz.choices import step
from tests.fuzz.peer import need
from tests.fuzz.steps.control import is_before, trip_counts
from tests.fuzz.subgraphs import COUNTER, of_one_rank, subgraph


def _row(g, x, i):
    """With its leading axis of size 1."""
    start = g.add("Unsqueeze", i, [0])
    return g.add("Slice", x, start, g.add("Add", start, [1]))


def _either(g, condition, then, otherwise):
    sides = {"then_branch": subgraph(g, lambda: [then()]), "else_branch": subgraph(g, lambda: [otherwise()])}
    return g.add("If", condition, **sides)


def _repeated(g, limit, change, start):
    body = subgraph(g, lambda i, go, old: [go, change(i, old)], *COUNTER, start)
    return of_one_rank(g, g.add("Loop", limit, g.choice([True, None]), start, body=body))


@step()
def change_carried_rank(g, x):
    def change(i, old):
        match kind:
            case 0:
                return g.add("Add", old, g.add("Gather", x, i))
            case 1:
                return g.add("Unsqueeze", old, [0])
            case 2:
                return g.add("Flatten", old, axis=0)
            case 3:
                return g.add("ReduceSum", old, keepdims=0)
        return _either(g, is_before(g, i, 1), lambda: g.add("Unsqueeze", old, [0]), lambda: old)

    kind = g.choice([0, 0, 0, 1, 2, 3, 4])
    need(x.rank and x.is_filled)
    limit = trip_counts(g, g.flag(), [len(y) for y in x.arrays])
    return _repeated(
        g, limit, change, g.case.constant(g.data(g.choice([(), (1,)]), x.dtype)) if kind == 0 else x
    )


@step()
def squeeze_each_row(g, x):
    def body(i, go):
        row = _row(g, x, i)
        match g.randrange(4):
            case 0:
                is_single = g.add("Equal", g.add("Gather", g.add("Shape", row), g.usually(0, -1)), 1)
                y = _either(g, is_single, lambda: g.add("Squeeze", row, [0]), lambda: row)
            case 1:
                y = _either(g, is_before(g, i, 1), lambda: g.add("Squeeze", row, [0]), lambda: row)
                y = g.add("Flatten", y, axis=0)
            case _:
                y = g.add("Squeeze", row)
        return [go, g.add("Neg", y) if g.flag() else y]

    need(x.rank and x.is_filled)
    limit = trip_counts(g, most=[len(y) for y in x.arrays])
    return of_one_rank(g, g.add("Loop", limit, True, body=subgraph(g, body, *COUNTER)))


@step()
def take_axis_from_counter(g, x):
    def change(i, old):
        axes = g.add("Unsqueeze", i, [0])
        match g.randrange(5):
            case 0:
                return g.add(g.choice(["ReduceSum", "ReduceMax"]), old, axes)
            case 1:
                return g.add("Slice", old, [-2], [99], axes)
            case 2:
                return g.add("Unsqueeze", old, axes)
        return g.add("CumSum", old, i, reverse=g.flag())

    need(x.rank and x.is_filled)
    return _repeated(g, trip_counts(g, g.flag(), [x.rank] * len(x.arrays)), change, x)
