"""Build a small text classifier as an ONNX model, compile it, and time it beside the same model in NumPy."""

import time
import timeit

import numpy as np
import onnx

import graphkiln

WORDS, WIDTH, HIDDEN, CLASSES = 5000, 96, 384, 4

GRAPH = """
<ir_version: 10, opset_import: ["": 20]>
classifier (int64[batch, tokens] ids) => (float[batch, classes] probabilities) {
    embedded = Gather(embedding, ids)
    normal = LayerNormalization(embedded, scale)
    wide = MatMul(normal, up)
    active = Gelu<approximate = "tanh">(wide)
    narrow = MatMul(active, down)
    mixed = Add(narrow, embedded)
    tokens_axis = Constant<value_ints = [1]>()
    pooled = ReduceMean<keepdims = 0>(mixed, tokens_axis)
    logits = MatMul(pooled, head)
    probabilities = Softmax(logits)
}
"""

rng = np.random.default_rng(0)
shapes = {
    "embedding": (WORDS, WIDTH),
    "scale": (WIDTH,),
    "up": (WIDTH, HIDDEN),
    "down": (HIDDEN, WIDTH),
    "head": (WIDTH, CLASSES),
}
weights = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}


def with_numpy(ids: np.ndarray) -> np.ndarray:
    embedded = weights["embedding"][ids.ravel()]
    centred = embedded - embedded.mean(-1, keepdims=True)
    wide = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * weights["scale"] @ weights["up"]
    active = 0.5 * wide * (1 + np.tanh(0.7978845608 * (wide + 0.044715 * wide * wide * wide)))
    pooled = (active @ weights["down"] + embedded).reshape(*ids.shape, WIDTH).mean(1)
    powers = np.exp(pooled @ weights["head"])
    return powers / powers.sum(-1, keepdims=True)


def main() -> None:
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())

    start = time.perf_counter()
    program = graphkiln.compile(model)
    print(f"Compiled once, in {time.perf_counter() - start:.1f} s: {program}\n")

    print(f"{'batch x tokens':>14} {'graphkiln':>12} {'NumPy':>12}")
    for shape in [(1, 8), (4, 32), (32, 100)]:
        feeds = {"ids": rng.integers(WORDS, size=shape)}
        np.testing.assert_allclose(program.run(feeds)["probabilities"], with_numpy(feeds["ids"]), atol=1e-4)
        time.sleep(0.2)  # lets the threads of NumPy's BLAS stop spinning
        ours = min(timeit.repeat(lambda feeds=feeds: program.run(feeds), number=5, repeat=10)) / 5
        theirs = min(timeit.repeat(lambda feeds=feeds: with_numpy(feeds["ids"]), number=5, repeat=10)) / 5
        times = f"{ours * 1e3:9.3f} ms {theirs * 1e3:9.3f} ms"
        print(f"{shape[0]:>8} x {shape[1]:<3} {times}  ({theirs / ours:.1f}x)")


if __name__ == "__main__":
    main()
