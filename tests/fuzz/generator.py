"""Random ONNX models: a few random steps, each mostly building on the last, or now and then very many."""

import importlib
import pkgutil
from contextlib import suppress

import numpy as np

from tests.fuzz import steps
from tests.fuzz.choices import Chooser
from tests.fuzz.evaluation import reads
from tests.fuzz.peer import Rejected

_STEP_COUNTS = [1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 4, 7]  # small models find more faults in an hour
_LARGE_SIZES = [30, 30, 30, 40, 40, 50, 50, 60, 80, 100, 150, 280]  # in nodes, and the last step overshoots

for subject in pkgutil.iter_modules(steps.__path__):
    importlib.import_module(f"{steps.__name__}.{subject.name}")


def random_case(seed):
    g = Chooser(seed)
    with np.errstate(all="ignore"):
        case = _grow_large(g) if g.case.is_large else _grow_small(g)
    # A value that is also an output must survive every rewrite that would absorb it.
    exposed = [n.output[0] for n in case.nodes if g.chance(0.03)]
    return case.pruned(list(dict.fromkeys(case.outputs + exposed)))


def _grow_small(g):
    count, pool = g.choice(_STEP_COUNTS), [g.input()]
    while len(pool) <= count:
        x = g.input() if g.chance(0.04) else pool[-1] if g.chance(0.75) else g.choice(pool)
        if y := g.grown(x):
            pool.append(y)
    return _with_loose_ends(g, pool)


def _grow_large(g):
    """Strands that start from old values and join others, so that many buffers live long, side by side."""
    size, pool = g.choice(_LARGE_SIZES), [g.input()]
    while len((case := _with_loose_ends(g, pool)).nodes) < size:
        g.birth = len(g.case.nodes)
        x = g.input() if g.chance(0.2) else g.choice(pool)
        for _ in range(g.randint(2, 5)):
            if y := g.grown(x):
                pool.append(x := y)
        with suppress(Rejected):
            pool.append(_joined(g, x, g.choice(pool)))
    return case


def _joined(g, x, other):
    alike = [y for y in g.tensors() if y.dtype == x.dtype and y.shape == x.shape and y is not x]
    if alike and g.flag():
        return g.add("Sub", x, g.choice(alike))
    return g.add("Concat", *(g.add("Flatten", y, axis=0) for y in (x, other)), axis=1)


def _with_loose_ends(g, pool):
    """The outputs are the last value, and those that nothing which is kept would read."""
    outputs, kept = [], set()
    producers = {name: n for n in g.case.nodes for name in n.output}
    for x in reversed(pool[1:]):
        waiting = [x.name] if x.name not in kept else []
        outputs += waiting
        while waiting:
            kept.add(name := waiting.pop())
            waiting += (y for y in reads(producers[name]) if y not in kept) if name in producers else ()
    return g.case.pruned(outputs[::-1])
