"""Random ONNX models: a few random steps, each of which mostly builds on the last."""

import importlib
import pkgutil
from contextlib import suppress

import numpy as np

from tests.fuzz import steps
from tests.fuzz.choices import STEPS, Chooser
from tests.fuzz.peer import Rejected

_STEP_COUNTS = [1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5, 7, 14]  # small models find more faults in an hour

for subject in pkgutil.iter_modules(steps.__path__):
    importlib.import_module(f"{steps.__name__}.{subject.name}")


def random_case(seed):
    g = Chooser(seed)
    choices = sorted(STEPS, key=lambda step: step.__name__)
    count, pool = g.choice(_STEP_COUNTS), [g.input()]
    while len(pool) <= count:
        x = g.input() if g.chance(0.04) else pool[-1] if g.chance(0.75) else g.choice(pool)
        (step,) = g.choices(choices, [STEPS[step] for step in choices])
        with suppress(Rejected), np.errstate(all="ignore"):
            pool.append(step(g, x))
    read = {name for n in g.case.nodes for name in n.input}
    case = g.case.pruned([x.name for x in pool[1:] if x.name not in read or x is pool[-1]])
    # A value that is also an output must survive every rewrite that would absorb it.
    exposed = [n.output[0] for n in case.nodes if g.chance(0.03)]
    return case.pruned(list(dict.fromkeys(case.outputs + exposed)))
