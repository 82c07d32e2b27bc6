"""The random choices that steps are made of: inputs, constants, axes and operands."""

import random
from contextlib import suppress

import numpy as np

from graphkiln.ir import DType
from tests.fuzz import wild
from tests.fuzz.cases import Case
from tests.fuzz.evaluation import RUNS
from tests.fuzz.opsets import OPSETS
from tests.fuzz.peer import Rejected, is_float, need
from tests.fuzz.values import Value

FLOATS = ["float32"] * 8 + ["float64", "float16", "float16", "bfloat16"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "int32", "uint32", "int64", "int64", "uint64"]
TYPES = [*FLOATS * 2, *INTEGERS, "bool"]
SIZES = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 17, 24, 33]
WIDTHS = [*SIZES, 31, 32, 48, 64, 70, 129]

_OPEN_SIZES = [(3, 7, 1), (9, 1, 2), (18, 4, 35), (40, 11, 23), (6, 13, 8), (2, 0, 5), (6, 13, 0)]
_LONG_SIZES = [64, 100, 257, 1000, 4099, 9001]
_MAX_INPUT_ELEMENTS = 20_000
_SHARE_OF_LARGE_MODELS = 0.02  # each takes as long as ten small ones
_FAVOUR = 5  # how much likelier the steps of a model's favourite subject are, so that they meet each other

STEPS = {}


def step(weight=1):
    """Register `function(g, x)`, which adds nodes to a model, and gives the value that they make of `x`."""

    def register(function):
        STEPS[function] = weight
        return function

    return register


class Chooser(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.case = Case(self.choice(OPSETS), self.chance(0.6), self.chance(_SHARE_OF_LARGE_MODELS))
        self.numbers, self.open_sizes = np.random.default_rng(seed), self.sample(_OPEN_SIZES, 2)
        self.share_of_open_axes = self.choice([0, 0.25, 0.5])
        self.has_nan = self.chance(0.12)
        self.wild_number = self.choice(wild.NUMBERS) if not self.has_nan and self.chance(0.2) else None
        self.hidden = set()  # the names inside finished subgraphs
        self.depth = 0  # of subgraphs that are being written
        self.birth = 0  # how many nodes there were when the present strand of the model began
        self._steps = sorted(STEPS, key=lambda step: step.__name__)
        favourite = self.choice(self._steps).__module__
        if (self.has_nan or self.wild_number) and self.chance(0.3):
            favourite = "tests.fuzz.steps.windows"  # where an element has neighbours to spoil
        self._weights = [STEPS[x] * (_FAVOUR if x.__module__ == favourite else 1) for x in self._steps]

    @property
    def is_young(self):
        return len(self.case.nodes) - self.birth < 6

    def add(self, operator, *operands, **attributes):
        if operator == "Shape" and attributes and self.case.opset < 15:
            start, end = attributes.get("start", 0), attributes.get("end", operands[0].rank)
            return self.add("Slice", self.add("Shape", *operands), [start], [end])
        return self.case.add(operator, *operands, **attributes)

    def grown(self, x):
        """What a random step makes of `x`, or None if it does not suit."""
        with suppress(Rejected):
            return self.choices(self._steps, self._weights)[0](self, x)

    def tensors(self):
        """Those that a new node may read."""
        values = (x for name, x in self.case.values.items() if name not in self.hidden)
        return [x for x in values if isinstance(x, Value)]

    def chance(self, probability):
        return self.random() < probability

    def usually(self, usual, *others):
        """What a pattern needs, or now and then a near miss."""
        return usual if self.chance(0.85) else self.choice(others)

    def flag(self):
        return self.randrange(2)

    def data(self, shape, dtype="float32"):
        """Small quarters or integers, whose sums and products are exact."""
        kind = DType.of(dtype).kind
        whole = self.numbers.integers(-6 if kind in ("signed", "float") else 0, 7, shape)
        return np.asarray({"float": whole / 4, "bool": whole % 2}.get(kind, whole)).astype(dtype)

    def weights(self, x, *shape, scale=1):
        need(all(isinstance(size, int) for size in shape))
        return np.asarray(self.data(shape, x.dtype) * scale).astype(x.dtype)

    def number(self, x, number):
        return np.array(number).astype(x.dtype)

    def fed(self, shapes, dtype):
        """An input, with a shape for each run."""
        arrays = [self.data(shape, dtype) for shape in shapes]
        if self.has_nan and is_float(dtype):
            for x in filter(np.size, arrays):
                x.flat[self.numbers.integers(x.size, size=2)] = self.sample([np.nan, np.inf, -np.inf], 2)
        x = self.case.value(arrays)
        if self.wild_number and is_float(dtype) and (size := arrays[0].size) > 1 and self.chance(0.7):
            start = self.choice([self.randrange(size), self.randrange(size), size - 1])
            x.wild = wild.planted(arrays[0], slice(start, start + self.usually(1, 2, 5)), self.wild_number)
        return x

    def size(self, choices=SIZES):
        """The size of an axis in each run."""
        is_open = self.chance(self.share_of_open_axes)
        return self.choice(self.open_sizes) if is_open else (self.choice(choices),) * RUNS

    def input(self, ranks=(0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5), types=TYPES):
        rank = self.choice(ranks)
        axes = [self.size(_LONG_SIZES if self.chance(0.06) else SIZES) for _ in range(rank)]
        shapes = [[sizes[run] for sizes in axes] for run in range(RUNS)]
        if max(map(np.prod, shapes)) > _MAX_INPUT_ELEMENTS:
            return self.input([rank], types)
        return self.fed(shapes, self.choice(types))

    def suited(self, x, ranks=(1, 2, 3, 4), types=FLOATS):
        """`x` if it has one of these ranks and types. While the model is young, a new input will do."""
        if x.rank in ranks and x.dtype.name in types:
            return x
        need(self.is_young)
        return self.input(ranks, types)

    def axis(self, x):
        need(x.rank)
        return self.randrange(x.rank)

    def axes(self, x):
        return self.sample(range(x.rank), self.axis(x) + 1)

    def partner(self, x):
        """An earlier value, an input or a constant that broadcasts against `x`."""
        if self.chance(0.3):
            dtype, shape = x.dtype, x.shape
            return self.choice([y for y in self.tensors() if y.dtype == dtype and y.shape == shape])
        kept, start = [self.chance(0.6) for _ in x.shape], self.choice([0, self.randint(0, x.rank)])
        if self.chance(0.5):
            shape = [n if keep and isinstance(n, int) else 1 for n, keep in zip(x.shape, kept, strict=True)]
            return self.case.constant(self.data(shape[start:], x.dtype))
        return self.fed([np.where(kept, y.shape, 1).astype(int)[start:] for y in x.arrays], x.dtype)

    def twin(self, x):
        """A new input of the same shape."""
        return self.fed([y.shape for y in x.arrays], x.dtype)

    def either_order(self, operator, a, b):
        return self.add(operator, *self.sample([a, b], 2))

    def swap_last_axes(self, x):
        return self.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def shape_with(self, x, axis, sizes, replaced=1):
        """The shape of `x`, computed as exporters do, with `sizes` in place of some axes."""
        before, after = self.add("Shape", x, end=axis), self.add("Shape", x, start=axis + replaced)
        return self.add("Concat", before, sizes, after, axis=0)
