"""Writes a subgraph with the steps that write the model around it."""

import numpy as np
import onnx
from onnx import helper

from tests.fuzz.evaluation import RUNS, reads
from tests.fuzz.peer import need
from tests.fuzz.values import Container, Value
from tests.onnx_models import graph

COUNTER = Value([np.array(0)] * RUNS), Value([np.array(True)] * RUNS)  # a loop's first two parameters

_MAX_DEPTH = 2
_MAX_TRIES = 6


def subgraph(g, write, *arguments):
    """`write(*parameters)` adds nodes, and gives the outputs. The parameters are like these arguments.

    So the nodes are chosen to suit the first trip. Evaluation shows whether they suit the others.
    """
    need(g.depth < _MAX_DEPTH)
    start, known, g.depth = len(g.case.nodes), len(g.case.values), g.depth + 1
    parameters = [g.case.named(_like(x)) for x in arguments]
    declared = {x.name: _declared(g, like) for x, like in zip(parameters, arguments, strict=True)}
    try:
        outputs = []
        for y in write(*parameters):
            is_own = y in parameters or any(y.name in n.output for n in g.case.nodes[start:])
            outputs.append(y if is_own and y not in outputs else _copied(g, y))
        nodes = g.case.nodes[start:]
    finally:
        del g.case.nodes[start:]
        g.depth -= 1
        g.hidden.update(list(g.case.values)[known:])
    read = dict.fromkeys(name for n in nodes for name in reads(n))
    fresh = [g.case.values[name] for name in list(g.case.values)[known:] if name in read]
    constants = {x.name: x.arrays[0] for x in fresh if x.is_constant} if g.flag() else {}
    return graph(nodes, declared, [y.name for y in outputs], constants)


def grown(g, x, steps):
    """What a few random steps make of `x`."""
    for _ in range(_MAX_TRIES):
        if steps and (y := g.grown(x)):
            x, steps = y, steps - 1
    return x


def of_one_rank(g, x):
    """Steps need a rank that is the same in every run."""
    return g.add("Reshape", x, [-1]) if x.shape is None else x


def _like(x):
    return Container(x.runs) if isinstance(x, Container) else Value(x.arrays, x.error, x.wild)


def _copied(g, y):
    need(isinstance(y, Value))
    return g.add("Identity", y)


def _declared(g, x):
    """Its shape is left out, since it may change on a later trip."""
    if x in COUNTER:
        return x.type
    if isinstance(x, Container) or g.flag():
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), None)
