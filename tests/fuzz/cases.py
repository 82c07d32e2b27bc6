"""A model that grows a node at a time. ONNX Runtime runs each new node, and so says whether it is valid."""

from dataclasses import dataclass, field

import numpy as np
import onnx

from tests.onnx_models import array, model, node, onnxruntime_session, tensor

_MAX_ELEMENTS = 60_000
_MAX_MAGNITUDE = 1000
_MAX_RANK = 5
_MAX_PRINTED = 10
_EXACT_STEP = 2.0**-6


class Rejected(Exception):
    """A step that was tried does not suit its operands."""


@dataclass(eq=False)
class Value:
    name: str
    arrays: list  # one for each run
    is_exact: bool  # free of rounding, so that a comparison or a cast must agree everywhere
    is_constant: bool = False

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
    runs: int
    values: dict = field(default_factory=dict)
    nodes: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def value(self, arrays, *, is_exact=True, is_constant=False):
        value = Value(f"v{len(self.values)}", arrays, is_exact, is_constant)
        self.values[value.name] = value
        return value

    def constant(self, data, dtype=None):
        return self.value([array(data, dtype)] * self.runs, is_constant=True)

    def add(self, operator, *operands, outputs=1, rounds=False, **attributes):
        """An operand is a `Value`, the data of a constant, or None. Gives the result, or a list of them."""
        inputs = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        names = [f"v{len(self.values) + index}" for index in range(outputs)]
        new = node(operator, [x.name if x else "" for x in inputs], names, **attributes)
        alone = Case(self.runs, self.values, [new], names)
        proto = alone.model()
        try:
            session = onnxruntime_session(proto)
            results = [session.run(None, feeds) for feeds in alone.feeds()]
        except Exception as error:
            raise Rejected from error
        if not all(map(_is_tame, zip(*results, strict=True))):
            raise Rejected
        is_exact = not rounds and all(self.values[name].is_exact for name in _reads(new, self.values))
        self.nodes.append(new)
        made = [
            self.value(list(arrays), is_exact=is_exact and all(map(_is_round, arrays)))
            for arrays in zip(*results, strict=True)
        ]
        return made[0] if outputs == 1 else made

    def sources(self):
        """The values that no node makes: inputs and constants."""
        made = {name for n in self.nodes for name in n.output}
        needed = [*(name for n in self.nodes for name in _reads(n, self.values)), *self.outputs]
        return [self.values[name] for name in dict.fromkeys(needed) if name not in made]

    def feeds(self):
        inputs = [x for x in self.sources() if not x.is_constant]
        return [{x.name: x.arrays[run] for x in inputs} for run in range(self.runs)]

    def model(self):
        sources = self.sources()
        inputs = {x.name: tensor(x.dtype, x.shape) for x in sources if not x.is_constant}
        return model(
            self.nodes, inputs, self.outputs, {x.name: x.arrays[0] for x in sources if x.is_constant}
        )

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
        return Case(self.runs, self.values, kept[::-1], list(outputs))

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
    return len({x.ndim for x in arrays}) == 1 and all(
        x.ndim <= _MAX_RANK and x.size <= _MAX_ELEMENTS and (np.abs(x.astype(float)) <= _MAX_MAGNITUDE).all()
        for x in arrays
    )


def _is_round(x):
    return not (x.astype(float) % _EXACT_STEP).any()
