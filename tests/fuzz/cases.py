"""A model that grows a node at a time. Each new node is evaluated, which also says whether it is valid."""

from dataclasses import dataclass, field, replace

import onnx

from tests.fuzz.evaluation import RUNS, Evaluator, reads
from tests.fuzz.opsets import spelt
from tests.fuzz.values import Container, Value, as_fed
from tests.onnx_models import array, model, node

_MAX_PRINTED = 10


@dataclass
class Case:
    opset: int
    winograd: bool  # whether convolutions may use that method, which rounds
    is_large: bool
    values: dict = field(default_factory=dict)
    nodes: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def __post_init__(self):
        self._evaluator = Evaluator(self.opset, self.winograd, self.values)

    def named(self, value):
        value.name = f"v{len(self.values)}"
        self.values[value.name] = value
        return value

    def value(self, arrays, **properties):
        return self.named(Value(arrays, **properties))

    def constant(self, data, dtype=None):
        return self.value([array(data, dtype)] * RUNS, is_constant=True)

    def add(self, operator, *operands, outputs=1, **attributes):
        """An operand is a value, the data of a constant, or None. Gives the result, or a list of them."""
        inputs = [x if x is None or isinstance(x, Value | Container) else self.constant(x) for x in operands]
        inputs, attributes = spelt(self.opset, operator, inputs, attributes)
        names = [f"v{len(self.values) + index}" for index in range(outputs)]
        new = node(operator, [x.name if x else "" for x in inputs], names, **attributes)
        results = self._evaluator.results(new)
        self.nodes.append(new)
        made = list(map(self.named, results))
        return made[0] if outputs == 1 else made

    def sources(self):
        """The values that no node makes: inputs and constants."""
        made = {name for n in self.nodes for name in n.output}
        needed = [*(name for n in self.nodes for name in reads(n)), *self.outputs]
        return [self.values[name] for name in dict.fromkeys(needed) if name not in made]

    def runs(self):
        """Each run's number, whether it has wild numbers, and its inputs."""
        inputs = [x for x in self.sources() if not x.is_constant]
        tensors = (y for x in inputs for y in (x.runs[0] if isinstance(x, Container) else [x]))
        runs = [(run, False) for run in range(RUNS)] + [(0, True)] * any(x.wild for x in tensors)
        return [(run, wild, {x.name: as_fed(x.in_run(run), wild) for x in inputs}) for run, wild in runs]

    def model(self):
        inputs = {x.name: x.type for x in self.sources() if not x.is_constant}
        constants = {x.name: x.arrays[0] for x in self.sources() if x.is_constant}
        return model(self.nodes, inputs, self.outputs, constants, self.opset)

    def text(self):
        """The model in ONNX's text syntax, without the elements of its larger constants."""
        graph = self.model().graph
        graph.name = f"opset_{self.opset}"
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
                needed.update(reads(n))
        return replace(self, nodes=kept[::-1], outputs=list(outputs))

    def shrunk(self, fails):
        """A smaller case for which `fails` still holds."""
        singles = [self.pruned([name]) for n in self.nodes for name in n.output]
        case = next(filter(fails, sorted(singles, key=lambda x: len(x.nodes))), self)
        for name in case.outputs if len(case.outputs) > 1 else ():
            if len(case.outputs) > 1 and fails(less := case.pruned([x for x in case.outputs if x != name])):
                case = less
        for n in filter(self._can_be_fed, case.nodes[::-1]):
            less = case.pruned(case.outputs, without=n)
            if 0 < len(less.nodes) < len(case.nodes) and fails(less):
                case = less
        return case

    def _can_be_fed(self, n):
        """A container that is always empty does not show its type."""
        return all(isinstance(y, Value) or y.items for y in map(self.values.get, n.output))
