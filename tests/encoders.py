"""Tiny transformer encoders, in the ways that exporters write them."""

import numpy as np

from tests.onnx_models import model, node, random, tensor

WORDS, WIDTH, HEADS, LONGEST = 30, 16, 2, 600
LOWEST = float(np.finfo(np.float32).min)


class Encoder:
    """`masking` and `head` name methods. `layer` is "spelt", "flat" (Gemm on merged rows) or "contrib"."""

    def __init__(self, masking="additive", head="first", *, penalty=LOWEST, layer="spelt", **more):
        self.nodes, self.constants, self.penalty = [], {}, np.float32(penalty)
        self.gain, self.product = more.get("gain", 0.3), getattr(self, more.get("product", "floats"))
        self.length = self.op("Gather", self.op("Shape", "ids"), 1)
        self.places = self.op("Range", 0, self.length, 1)
        x = self.op("Gather", random(WORDS, WIDTH), "ids")
        x = self.normalised(self.op("Add", x, self.op("Gather", random(LONGEST, WIDTH), self.places)))
        self.shape, adjust = self.op("Shape", x), getattr(self, masking)()
        for _ in range(2):
            x = self.normalised(self.op("Add", x, self.linear(getattr(self, layer)(x, adjust))))
            x = self.normalised(self.op("Add", x, self.linear(self.op("Relu", self.linear(x)))))
        self.nodes.append(node("Identity", [getattr(self, head)(x)], "y"))
        inputs = dict.fromkeys(["ids", "mask"], tensor(np.int64, more.get("shape", ["batch", "length"])))
        self.proto = model(self.nodes, inputs, ["y"], self.constants)

    def op(self, operator, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else f"c{len(self.nodes)}_{at}" for at, x in enumerate(inputs)]
        self.constants |= {name: x for name, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        results = [f"t{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(node(operator, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def weights(self, *shape):
        return random(*shape, seed=len(self.nodes)) * np.float32(self.gain)

    def normalised(self, x):
        return self.op("LayerNormalization", x, 1 + self.weights(WIDTH), self.weights(WIDTH))

    def linear(self, x):
        return self.op("Add", self.product(x), self.weights(WIDTH))

    # Products

    def floats(self, x):
        return self.op("MatMul", x, self.weights(WIDTH, WIDTH))

    def _bytes(self):
        return random(WIDTH, WIDTH, dtype=np.int8, seed=len(self.nodes))

    def byte_weights(self, x):
        return self.op("MatMul", x, self.op("DequantizeLinear", self._bytes(), 0.05))

    def dynamic_bytes(self, x):
        steps, scale, zero = self.op("DynamicQuantizeLinear", x, outputs=3)
        product = self.op("Cast", self.op("MatMulInteger", steps, self._bytes(), zero), to=1)
        return self.op("Mul", product, self.op("Mul", scale, 0.05))

    # Masks, each as a function of the scores

    def _floats(self, *axes):
        return self.op("Cast", self.op("Unsqueeze", "mask", list(axes)), to=1)

    def _adding(self, allowed):
        offsets = self.op("Mul", self.op("Sub", 1.0, allowed), self.penalty)
        return lambda scores: self.op("Add", scores, offsets)

    def _distances(self):
        return self.op("Sub", self.op("Unsqueeze", self.places, [1]), self.places)

    def unmasked(self):
        return lambda scores: scores

    def additive(self):
        return self._adding(self._floats(1, 2))

    def filled(self):
        hidden = self.op("Equal", self.op("Unsqueeze", "mask", [1, 2]), 0)
        return lambda scores: self.op("Where", hidden, self.penalty, scores)

    def both_ways(self):
        return self._adding(self.op("Mul", self._floats(1, 2), self._floats(1, 3)))

    def causal(self):
        earlier = self.op("Cast", self.op("GreaterOrEqual", self._distances(), 0), to=1)
        return self._adding(self.op("Mul", self._floats(1, 2), earlier))

    def relative(self):
        bias = self.op("Gather", random(HEADS, 2 * LONGEST), self._distances(), axis=1)
        masked = self.additive()
        return lambda scores: masked(self.op("Add", scores, bias))

    def disentangled(self):
        """As in DeBERTa: queries and keys each meet a table of distances. Heads are merged with the batch."""
        places = self.op("Clip", self.op("Add", self._distances(), 3), 0, 6)
        is_live = self.op("Cast", self.op("Mul", self._floats(1, 2), self._floats(1, 3)), to=9)

        def bias(x, shape):
            merged = self.op("Reshape", x, self.op("Concat", [-1], self.op("Shape", x, start=2), axis=0))
            products = self.op("MatMul", self.before_bias(merged), self.weights(WIDTH // HEADS, 7))
            index = self.op(
                "Expand", places, self.op("Concat", self.op("Shape", merged, end=1), [1, 1], axis=0)
            )
            return self.op("Reshape", self.op("GatherElements", products, index, axis=2), shape)

        def adjust(scores):
            shape, swap = self.op("Shape", scores), {"perm": (0, 1, 3, 2)}
            by_key = self.op("Transpose", bias(self.op("Transpose", self.keys, **swap), shape), **swap)
            both = self.op("Add", bias(self.queries, shape), by_key)
            return self.op("Where", is_live, self.op("Add", scores, both), self.penalty)

        return adjust

    def before_bias(self, x):
        return x

    # Attention

    def _attend(self, projections, adjust):
        q, k, v = (
            self.op("Transpose", self.op("Reshape", x, [0, 0, HEADS, WIDTH // HEADS]), perm=order)
            for x, order in zip(projections, [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)], strict=True)
        )
        self.queries, self.keys = q, k
        weights = self.op("Softmax", adjust(self.op("Div", self.op("MatMul", q, k), 3.0)))
        heads = self.op("Transpose", self.op("MatMul", weights, v), perm=(0, 2, 1, 3))
        return self.op("Reshape", heads, [0, 0, WIDTH])

    def spelt(self, x, adjust):
        return self._attend([self.linear(x) for _ in range(3)], adjust)

    def flat(self, x, adjust):
        rows = self.op("Reshape", x, [-1, WIDTH])
        products = [self.op("Tanh", self.op("Gemm", rows, self.weights(WIDTH, WIDTH))) for _ in range(3)]
        return self._attend([self.op("Reshape", y, self.shape) for y in products], adjust)

    def contrib(self, x, adjust):
        operands = self.weights(WIDTH, 3 * WIDTH), self.weights(3 * WIDTH), self.op("Cast", "mask", to=6)
        return self.op("Attention", x, *operands, num_heads=HEADS, domain="com.microsoft")

    # Heads

    def tokens(self, x):
        return x

    def first(self, x):
        return self.linear(self.op("Gather", x, 0, axis=1))

    def final(self, x):
        return self.op("Gather", x, -1, axis=1)

    def last_live(self, x):
        last = self.op("Sub", self.op("ReduceSum", "mask", [1]), 1)
        return self.op("GatherND", x, last, batch_dims=1)

    def mean(self, x):
        weights = self.op("Expand", self._floats(2), self.op("Shape", x))
        count = self.op("Max", self.op("ReduceSum", weights, [1]), 1e-9)
        return self.op("Div", self.op("ReduceSum", self.op("Mul", x, weights), [1]), count)

    def summed(self, x):
        return self.op("MatMul", self._floats(1), x)

    def contracted(self, x):
        return self.op("Einsum", x, self.op("Cast", "mask", to=1), equation="bsd,bs->bd")

    def leading(self, x):
        return self.op("Slice", x, [0], [1], [1])

    def highest(self, x):
        hidden = self.op("Equal", self.op("Unsqueeze", "mask", [2]), 0)
        return self.op("ReduceMax", self.op("Where", hidden, -1e9, x), [1])

    def unmasked_mean(self, x):
        return self.op("ReduceMean", x, [1])


def feeds(*masks):
    """A mask is a string of digits."""
    mask = np.array([[int(digit) for digit in row] for row in masks], np.int64)
    return {"ids": np.random.default_rng(0).integers(0, WORDS, mask.shape), "mask": mask}
