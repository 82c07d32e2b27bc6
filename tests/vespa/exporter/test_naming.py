import re

import numpy as np
import pytest

from tests.onnx_models import model, node, parse, random
from tests.vespa_models import export, round_trip


class RandomGraph:
    """Transposes, concats, broadcasts, matmuls and reductions, with NumPy's result beside each value.

    Sizes are small and often equal, so that a wrongly tied axis gives wrong values and not a type error.
    """

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.feeds, self.constants, self.values = [], {}, {}, {}
        self.leaf(self.rng.integers(1, 4, self.rng.integers(1, 5)), self.feeds)
        for _ in range(self.rng.integers(2, 12)):
            name = self.pick(list(self.values)[-3:])
            steps = [self.transpose, self.concat, self.broadcast, self.matmul, self.reduce, self.reshape]
            self.pick(steps if self.values[name].ndim else [self.broadcast])(name, self.values[name])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def leaf(self, shape, table=None):
        table = self.pick([self.feeds, self.constants]) if table is None else table
        name = f"v{len(self.values)}"
        table[name] = self.values[name] = np.asarray(self.rng.uniform(-1, 1, shape), np.float32)
        return name

    def operand(self, shape):
        """An earlier value that has this shape in some order, or a new one."""
        similar = [name for name, x in self.values.items() if sorted(x.shape) == sorted(shape)]
        if not similar or not len(shape) or self.rng.random() < 0.3:
            return self.leaf(shape)
        x = self.values[name := self.pick(similar)]
        order, shuffled = np.zeros(x.ndim, int), self.rng.permutation(x.ndim)
        order[np.argsort(shape)] = sorted(shuffled, key=lambda axis: x.shape[axis])
        return self.add("Transpose", [name], x.transpose(order), perm=order.tolist())

    def integers(self, numbers):
        self.constants[name := f"i{len(self.constants)}"] = np.array(numbers, np.int64)
        return name

    def add(self, operator, inputs, result, **attributes):
        self.values[name := f"v{len(self.values)}"] = np.asarray(result)
        self.nodes.append(node(operator, inputs, [name], **attributes))
        return name

    def transpose(self, name, x):
        order = self.rng.permutation(x.ndim).tolist()
        self.add("Transpose", [name], x.transpose(order), perm=order)

    def concat(self, name, x):
        axis, parts = int(self.rng.integers(x.ndim)), [name]
        for _ in range(self.rng.integers(1, 3)):
            parts.append(self.operand((*x.shape[:axis], self.rng.integers(1, 4), *x.shape[axis + 1 :])))
        self.add("Concat", parts, np.concatenate([self.values[part] for part in parts], axis), axis=axis)

    def broadcast(self, name, x):
        shape = [self.pick([1, size, size]) if size > 1 else self.pick([1, 2, 3]) for size in x.shape]
        shape = self.pick([shape, shape[1:], [2, *shape][-4:]])
        if shape and self.rng.random() < 0.3:
            self.add("Expand", [name, self.integers(shape)], x * np.ones(shape, x.dtype))
        else:
            operator, function = self.pick([("Sub", np.subtract), ("Mul", np.multiply)])
            self.add(operator, [name, other := self.operand(shape)], function(x, self.values[other]))

    def matmul(self, name, x):
        batch = self.pick([(), x.shape[:-2]])
        other = self.operand((*batch, x.shape[-1], self.rng.integers(1, 4)))
        self.add("MatMul", [name, other], x @ self.values[other])

    def reduce(self, name, x):
        axes, keep = self.rng.permutation(x.ndim)[: self.pick([1, 1, 2])].tolist(), self.pick([0, 1])
        operator, function = self.pick(
            [("ReduceSum", np.sum), ("ReduceMax", np.max), ("ReduceMean", np.mean)]
        )
        self.add(
            operator, [name, self.integers(axes)], function(x, tuple(axes), keepdims=keep), keepdims=keep
        )

    def reshape(self, name, x):
        shape = self.rng.permutation(x.shape).tolist()
        self.add("Reshape", [name, self.integers(shape)], x.reshape(shape))


@pytest.mark.parametrize("seed", range(150))
def test_a_random_graph_round_trips(tmp_path, seed):
    graph = RandomGraph(seed)
    outputs = [each.output[0] for each in graph.nodes[::-3]]
    proto = model(graph.nodes, graph.feeds, outputs, graph.constants)
    expected = [graph.values[name] for name in outputs]
    round_trip(tmp_path, proto, graph.feeds, expected, target="ref" if seed % 10 else "cpu")


WEIGHTS = {"w": random(4, 4), "up": random(4, 6), "down": random(6, 4), "last": random(4, 1)}


def exported(folder, steps):
    nodes = [node(operator, inputs, output) for operator, inputs, output in steps]
    x = random(4, 4, seed=1)
    return round_trip(folder, model(nodes, {"x": x}, ["y"], WEIGHTS), {"x": x})


@pytest.mark.parametrize(
    ("renames", "steps"),
    [
        (0, [("Transpose", "x", "t"), ("Relu", "t", "r"), ("Transpose", "r", "y")]),
        (0, [("MatMul", "x up", "h"), ("MatMul", "h down", "t"), ("Add", "t x", "y")]),
        (1, [("Transpose", "x", "t"), ("Add", "x t", "y")]),
        (1, [("MatMul", "x w", "t"), ("Add", "x t", "y")]),
        (2, [("Transpose", "x", "t"), ("MatMul", "x t", "y")]),
    ],
)
def test_only_unavoidable_renames_remain(tmp_path, renames, steps):
    assert exported(tmp_path, steps).count("rename(") == renames


def test_the_contracted_dimension_sorts_last(tmp_path):
    text = exported(tmp_path, [("MatMul", "x up", "a"), ("MatMul", "a down", "b"), ("MatMul", "b last", "y")])
    products = re.findall(r"constant\((\w+)\)\), sum, (\w+)\)", text)
    assert len(products) == 3
    for constant, contracted in products:
        assert re.search(rf"{constant} tensor<float>\(.*\b{contracted}\[\d+\]\):", text)
    assert "rename(" not in text


def test_a_value_used_twice_is_written_once_and_shared_weights_are_stored_once(tmp_path):
    def files(steps):
        nodes = []
        for i in range(steps):
            nodes += [node("MatMul", f"v{i} w", f"p{i}"), node("Mul", f"p{i} v{i}", f"v{i + 1}")]
        proto = model(nodes, {"v0": random(1, 70)}, [f"v{steps}"], {"w": random(70, 70) / 100})
        return export(proto, tmp_path / str(steps))

    short, long = files(50), files(1000)
    assert long.profile.stat().st_size < 25 * short.profile.stat().st_size
    assert len(list((tmp_path / "1000/constants").iterdir())) == 1


def test_an_export_is_deterministic(tmp_path):
    graph = RandomGraph(7)
    proto = model(graph.nodes, graph.feeds, list(graph.values)[-1:], graph.constants)
    first, second = ([path.read_bytes() for path in export(proto, tmp_path / name).files] for name in "ab")
    assert first == second


def test_more_than_ten_axes_keep_their_order(tmp_path):
    proto = parse("(float[2,1,3,1,1,1,1,1,1,2,4] x) => (y) { y = Transpose(x) }")
    round_trip(tmp_path, proto, {"x": random(2, 1, 3, 1, 1, 1, 1, 1, 1, 2, 4)})


def test_a_scalar_is_never_left_of_a_tensor(tmp_path):
    """Vespa's Java evaluator swaps such operands, or fails."""
    proto = parse("(float s, float[3] x) => (y, z) <float two = {2}> { y = Div(s, x) z = Pow(two, x) }")
    text = round_trip(tmp_path, proto, {"s": random(), "x": random(3)})
    assert "join(query(s), query(x), f(a,b)(a / b))" in text
    assert "map(query(x), f(b)(pow(2, b)))" in text
