"""Tells a wrong answer from a rounding that fell the other way.

A float that lies halfway between two integers goes up in one engine and down in another, by its last bit.
In a quantised model, that one step then moves many values in the next layer, and the outputs part by far
more than floats do, though neither engine is wrong. So the reference is made to round as we did:

    ours:       x -> layer -> round -> a ----------> layer -> y
                                       |  copied
    reference:  x -> layer -> round -> b     a ----> layer -> z

We are right if z agrees with y, and b differs from a only where the value before it is on the edge.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

import graphkiln
from graphkiln.diagnostics.comparison import Tolerance
from graphkiln.diagnostics.surgery import Surgeon, declaration, label_of
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.onnx.loading import load_file
from graphkiln.quantizer.protos import all_graphs, attribute
from graphkiln.runtime.program import Tensors

Engine = Callable[[onnx.ModelProto, Tensors], Tensors]

_EXACT = ("Cast", "Ceil", "Floor", "Round")  # the same operand must give the same result
_DIVIDING = ("QuantizeLinear", "DynamicQuantizeLinear")  # one engine may multiply by a reciprocal
_EDGE = 2e-5  # of a tensor's largest magnitude: what a long sum of float32 may differ by
# These round inside themselves, where no edge can be seen, and so are held to what chance would give.
_INTEGERS_TO_INTEGERS = ("QLinear", "QGemm")
_MOST_TIPPED = 0.05  # of the elements; to cut off in place of rounding would move half
_THROUGH_INTEGERS = "DynamicQuantizeMatMul"
_ONE_STEP = 1 / 127  # of a signed byte's range
# ONNX Runtime rounds this one's input and every state to bytes, and we keep them as floats.
_NOT_ROUNDED = "DynamicQuantizeLSTM"
_MOST_DRIFT = 8 * _ONE_STEP  # its roundings add up over the steps


def tipped_roundings(
    surgeon: Surgeon, inputs: Tensors, actual: Tensors, ours: Engine, reference: Engine, tolerance: Tolerance
) -> dict[str, str]:
    """What was rounded otherwise, by node. Empty, unless that is all that sets `actual` apart."""
    rounded = {
        name: index for index in sorted(surgeon.variable) for name in _rounded_by(surgeon.nodes[index])
    }
    if not rounded:
        return {}
    everything, tipped = range(len(surgeon.nodes)), {}
    operands = [name for index in rounded.values() for name in surgeon.severed({index})]
    try:
        forced = ours(*surgeon.cut(everything, dict.fromkeys([*actual, *rounded]), inputs))
        forced = {name: forced[name] for name in rounded}
        model, given = surgeon.cut(everything, dict.fromkeys([*actual, *operands]), inputs)
        own_names = _force(model.graph, forced)
        values = inputs | reference(model, given | forced)
        if tolerance.problems(actual, {name: values[name] for name in actual}):
            return {}
        for name, index in rounded.items():
            node, have, want = surgeon.nodes[index], forced[name], values[own_names[name]]
            if have.shape != want.shape:
                return {}
            if not (differs := (have != want) & ~(np.isnan(have) & np.isnan(want))).any():
                continue
            if not _is_chance(surgeon, name, have, want, differs, values, reference):
                return {}
            tipped[label_of(node)] = f"{differs.sum():,} of {differs.size:,} values fell the other way"
            if node.op_type == _NOT_ROUNDED:  # that bound is loose, so `ref` must agree as usual
                model, given = surgeon.cut({index}, [name], values)
                if tolerance.problems({name: have}, graphkiln.compile(model, "ref").run(given)):
                    return {}
                tipped[label_of(node)] = "graphkiln does not round its activations to bytes"
    except GraphkilnError:  # an engine cannot run the model that way, so nothing is shown
        return {}
    return tipped


def _rounded_by(node: onnx.NodeProto) -> list[str]:
    if node.op_type == _NOT_ROUNDED:
        return [name for name in node.output if name]
    if node.op_type == "Cast" and "INT" not in onnx.TensorProto.DataType.Name(attribute(node, "to", 0)):
        return []
    rounds = node.op_type in (*_EXACT, *_DIVIDING, _THROUGH_INTEGERS)
    return [*node.output[:1]] if rounds or node.op_type.startswith(_INTEGERS_TO_INTEGERS) else []


def _force(graph: onnx.GraphProto, forced: Tensors) -> dict[str, str]:
    """Makes these values inputs. What the nodes make of them is an output, by the name that this gives."""
    names = {name: f"{name} as the reference rounds it" for name in forced}
    for node in graph.node:
        node.output[:] = [names.get(name, name) for name in node.output]
    graph.input.extend(declaration(name, array) for name, array in forced.items())
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names.values()))
    return names


def _is_chance(
    surgeon: Surgeon, name: str, have: Any, want: Any, differs: Any, values: Tensors, reference: Engine
) -> bool:
    """Whether the last bits of a node's operands can account for the difference in its result, `name`."""
    node = surgeon.nodes[index := surgeon.producers[name]]
    errors = np.abs(have.astype(np.float64) - want.astype(np.float64))[differs]
    if share := {_THROUGH_INTEGERS: _ONE_STEP, _NOT_ROUNDED: _MOST_DRIFT}.get(node.op_type):
        return bool(errors.max() <= share * _largest(want))
    if node.op_type.startswith(_INTEGERS_TO_INTEGERS):
        return bool(errors.max() <= 1 and errors.size <= max(1, _MOST_TIPPED * want.size))
    x, is_computed = values.get(node.input[0]), node.input[0] in surgeon.producers
    if x is None or "float" not in x.dtype.name or (node.op_type in _EXACT and not is_computed):
        return False
    # Round again, with the operand nudged each way. Our result must lie between the two.
    edge = max(_EDGE, float(np.spacing(x.dtype.type(1)))) * _largest(x)
    nudged = (np.where(differs, x + step, x).astype(x.dtype) for step in (-edge, edge))
    results = [reference(*surgeon.cut({index}, [name], values | {node.input[0]: y}))[name] for y in nudged]
    a, b, ours = (y.astype(np.float64)[differs] for y in (*results, have))
    return bool(np.all((np.minimum(a, b) <= ours) & (ours <= np.maximum(a, b))))


def _largest(x: Any) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def may_round_to_bytes(path: str) -> bool:
    """Whether the model leaves an engine free to round a product's rows to 8 bits, or not to."""
    nodes = (node for graph in all_graphs(load_file(path).graph) for node in graph.node)
    return any(attribute(node, "accuracy_level", 0) == 4 for node in nodes)
