"""What a node should give. ONNX Runtime computes, a node at a time, and on each trip of a loop."""

from collections import ChainMap

from onnx import helper

from tests.fuzz.meanings import MEANINGS
from tests.fuzz.peer import Peer, is_float, need
from tests.fuzz.rounding import errors_of, magnitude
from tests.fuzz.values import Value, joined
from tests.fuzz.wild import wild_results

RUNS = 3  # each with its own sizes and elements

_MAX_ELEMENTS = 60_000
_MAX_FLOAT, _MAX_INTEGER = 20_000, 2**24
_MAX_RANK = 5


def reads(node):
    """The names that a node takes from around it, also for its subgraphs."""
    names = list(filter(None, node.input))
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {x.name for x in (*body.input, *body.initializer)} | {y for n in body.node for y in n.output}
        names += (name for n in body.node for name in reads(n) if name not in own)
    return list(dict.fromkeys(names))


class Evaluator:
    def __init__(self, opset, winograd, known):
        """`known` has every value of the model by its name, and so says which are constants."""
        self._opset, self._winograd, self._known, self._peers = opset, winograd, known, {}

    def results(self, node):
        """In all the runs."""
        operands = {name: self._known[name] for name in reads(node)}
        if not self._has_meaning(node):
            return self._ask_peer(node, operands)
        scopes = ({name: x.in_run(run) for name, x in operands.items()} for run in range(RUNS))
        results = list(map(joined, zip(*(self._in_one_run(node, scope) for scope in scopes), strict=True)))
        need(all(_is_tame(y.arrays) for y in results if isinstance(y, Value)))
        return results

    def _has_meaning(self, node):
        return node.op_type in MEANINGS and (node.op_type, self._opset) != ("Scan", 8)

    def _in_one_run(self, node, scope):
        if not self._has_meaning(node):
            return self._ask_peer(node, {name: scope[name] for name in reads(node)})
        fields = {
            x.name: self._as_function(x.g, scope) if x.HasField("g") else helper.get_attribute_value(x)
            for x in node.attribute
        }
        results = MEANINGS[node.op_type](*(scope[name] if name else None for name in node.input), **fields)
        need(len(results) == len(node.output))  # a loop with no trips has stacked nothing
        return results

    def _as_function(self, body, outer):
        def call(*arguments):
            own = {x.name: self._known[x.name].in_run(0) for x in body.initializer}
            scope = ChainMap(own | dict(zip((x.name for x in body.input), arguments, strict=True)), outer)
            for node in body.node:
                scope.update(zip(node.output, self._in_one_run(node, scope), strict=True))
            return [scope[y.name] for y in body.output]

        return call

    def _ask_peer(self, node, operands):
        fed = {name: x for name, x in operands.items() if not self._known[name].is_constant}
        key = node.SerializeToString(), *(None if x.shape is None else x.rank for x in fed.values())
        if key not in self._peers:
            constants = {name: x.arrays[0] for name, x in operands.items() if name not in fed}
            self._peers[key] = Peer(node, self._opset, fed, constants)
        peer, count = self._peers[key], len(next(iter(operands.values())).arrays)
        runs = [peer.run({name: x.arrays[run] for name, x in fed.items()}) for run in range(count)]
        arrays = list(zip(*runs, strict=True))
        need(all(_is_tame(ys) and len({y.ndim for y in ys}) == 1 for ys in arrays))
        may_be_exact = not (node.op_type in ("Conv", "ConvTranspose") and self._winograd)
        errors = errors_of(node.op_type, list(operands.values()), fed, peer, runs, may_be_exact=may_be_exact)
        results = [
            Value([y.astype(dtype, copy=False) for y in ys], error)
            for ys, dtype, error in zip(arrays, peer.dtypes, errors, strict=True)
        ]
        for y, wild in zip(results, wild_results(node.op_type, fed, peer, results), strict=True):
            y.wild = wild
        return results


def _is_tame(arrays):
    is_small = all(x.ndim <= _MAX_RANK and x.size <= _MAX_ELEMENTS for x in arrays)
    return is_small and magnitude(arrays) <= (_MAX_FLOAT if is_float(arrays[0].dtype) else _MAX_INTEGER)
