"""A model that grows a node at a time. ONNX Runtime runs each new node, and so says whether it is valid."""

from dataclasses import dataclass, field, replace

import onnx

from tests.fuzz.peer import OPSET, Peer, is_float, need
from tests.fuzz.rounding import errors_of, magnitude
from tests.onnx_models import array, model, node, tensor

RUNS = 3  # each with its own sizes and elements

_MAX_ELEMENTS = 60_000
_MAX_FLOAT, _MAX_INTEGER = 20_000, 2**24
_MAX_RANK = 5
_MAX_PRINTED = 10


@dataclass(eq=False)
class Value:
    name: str
    arrays: list  # one for each run
    error: float = 0  # how far rounding may move an element
    is_constant: bool = False

    @property
    def is_exact(self):
        return self.error == 0

    @property
    def is_filled(self):
        return all(x.size for x in self.arrays)

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        """An axis that differs between the runs is named after its sizes."""
        axes = zip(*(x.shape for x in self.arrays), strict=True)
        return [sizes[0] if len(set(sizes)) == 1 else "n" + "_".join(map(str, sizes)) for sizes in axes]


@dataclass
class Case:
    winograd: bool  # whether convolutions may use that method, which rounds, and spreads NaN over a tile
    values: dict = field(default_factory=dict)
    nodes: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def value(self, arrays, *, error=0, is_constant=False):
        value = Value(f"v{len(self.values)}", arrays, error, is_constant)
        self.values[value.name] = value
        return value

    def constant(self, data, dtype=None):
        return self.value([array(data, dtype)] * RUNS, is_constant=True)

    def add(self, operator, *operands, outputs=1, **attributes):
        """An operand is a `Value`, the data of a constant, or None. Gives the result, or a list of them."""
        inputs = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        names = [f"v{len(self.values) + index}" for index in range(outputs)]
        new = node(operator, [x.name if x else "" for x in inputs], names, **attributes)
        alone = replace(self, nodes=[new], outputs=names)
        peer = Peer(new, alone.feeds(), alone.constants())
        results = list(zip(*peer.results, strict=True))
        need(all(map(_is_tame, results)))
        errors = errors_of(alone, peer)
        self.nodes.append(new)
        made = [
            self.value([x.astype(dtype) for x in arrays], error=error)
            for arrays, dtype, error in zip(results, peer.dtypes, errors, strict=True)
        ]
        return made[0] if outputs == 1 else made

    def sources(self):
        """The values that no node makes: inputs and constants."""
        made = {name for n in self.nodes for name in n.output}
        needed = [*(name for n in self.nodes for name in _reads(n, self.values)), *self.outputs]
        return [self.values[name] for name in dict.fromkeys(needed) if name not in made]

    def feeds(self):
        inputs = [x for x in self.sources() if not x.is_constant]
        return [{x.name: x.arrays[run] for x in inputs} for run in range(RUNS)]

    def constants(self):
        return {x.name: x.arrays[0] for x in self.sources() if x.is_constant}

    def model(self):
        inputs = {x.name: tensor(x.dtype, x.shape) for x in self.sources() if not x.is_constant}
        return model(self.nodes, inputs, self.outputs, self.constants(), OPSET)

    def text(self):
        """The model in ONNX's text syntax, without the elements of its larger constants."""
        graph = self.model().graph
        for constant in graph.initializer:
            data = self.values[constant.name].arrays[0]
            constant.ClearField("raw_data")
            if data.size <= _MAX_PRINTED:
                constant.CopyFrom(
                    onnx.helper.make_tensor(constant.name, constant.data_type, data.shape, data)
                )
        return onnx.printer.to_text(graph)

    def pruned(self, outputs, without=None):
        """Only what these outputs need. The results of the node that is left out become inputs."""
        needed, kept = set(outputs), []
        for n in reversed(self.nodes):
            if n is not without and needed.intersection(n.output):
                kept.append(n)
                needed.update(_reads(n, self.values))
        return replace(self, nodes=kept[::-1], outputs=list(outputs))

    def shrunk(self, fails):
        """A smaller case for which `fails` still holds."""
        singles = [self.pruned([name]) for n in self.nodes for name in n.output]
        case = next(filter(fails, sorted(singles, key=lambda x: len(x.nodes))), self)
        for name in case.outputs if len(case.outputs) > 1 else ():
            if len(case.outputs) > 1 and fails(less := case.pruned([x for x in case.outputs if x != name])):
                case = less
        for n in case.nodes[::-1]:
            less = case.pruned(case.outputs, without=n)
            if 0 < len(less.nodes) < len(case.nodes) and fails(less):
                case = less
        return case


def _reads(n, known):
    inner = (name for attribute in n.attribute for x in attribute.g.node for name in _reads(x, known))
    return [name for name in (*n.input, *inner) if name in known]


def _is_tame(arrays):
    return (
        len({x.ndim for x in arrays}) == 1
        and all(x.ndim <= _MAX_RANK and x.size <= _MAX_ELEMENTS for x in arrays)
        and magnitude(arrays) <= (_MAX_FLOAT if is_float(arrays[0].dtype) else _MAX_INTEGER)
    )
