"""Time a ranking model compiled from ONNX, beside its Vespa export loaded back with a batch of documents.

python benchmarks/vespa_ranker.py [model.onnx] [--documents 1000] [--threads N]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import timeit
from functools import partial
from itertools import pairwise

import numpy as np
import onnx
from measuring import in_turns
from onnx import helper, numpy_helper

import graphkiln
from graphkiln import vespa

ALLOWED_RATIO = 1.2
ROUNDS = 41
RUNS_IN_A_ROUND = 50


def multilayer_ranker() -> onnx.ModelProto:
    """Three groups of features, two hidden layers and a score."""
    random, groups = np.random.default_rng(0), {"user": 24, "item": 24, "context": 16}
    nodes, weights = [helper.make_node("Concat", list(groups), ["layer0"], axis=1)], {}
    for layer, (width, height) in enumerate(pairwise([sum(groups.values()), 128, 64, 1])):
        weights[f"w{layer}"] = random.standard_normal((height, width)) / width**0.5
        weights[f"b{layer}"] = random.standard_normal(height) / 10
        activation, result = ("Relu", f"layer{layer + 1}") if height > 1 else ("Sigmoid", "score")
        nodes += [
            helper.make_node("Gemm", [f"layer{layer}", f"w{layer}", f"b{layer}"], [f"sum{layer}"], transB=1),
            helper.make_node(activation, [f"sum{layer}"], [result]),
        ]
    *inputs, output = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", size])
        for name, size in {**groups, "score": 1}.items()
    )
    stored = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()]
    return helper.make_model(helper.make_graph(nodes, "ranker", inputs, [output], stored))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model", nargs="?", help="its float inputs have a leading batch axis, and no other open"
    )
    parser.add_argument("--documents", type=int, default=1000)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    model, count = arguments.model or multilayer_ranker(), arguments.documents

    direct = graphkiln.compile(model, threads=arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        bind = {name: f"attribute(field{number})" for number, name in enumerate(direct.inputs)}
        export = vespa.export(model, folder, bind=bind)
        functions = list(export.outputs.values())
        loaded = vespa.load(export.profile, functions, batch=list(bind.values()), threads=arguments.threads)

    random = np.random.default_rng(1)
    rows = {
        name: random.standard_normal((count, *spec.shape[1:])).astype(spec.dtype)
        for name, spec in direct.inputs.items()
    }
    documents = {bind[name]: array[:, None] for name, array in rows.items()}
    runs = partial(direct.run, rows), partial(loaded.run, documents)
    for want, got in zip(*(run().values() for run in runs), strict=True):
        np.testing.assert_allclose(got[:, 0], want, rtol=1e-4, atol=1e-5)

    turns = in_turns(runs, partial(timeit.timeit, number=RUNS_IN_A_ROUND), ROUNDS)
    onnx_ms, vespa_ms = (1000 * statistics.median(own) / RUNS_IN_A_ROUND for own in turns)
    ratio = statistics.median(second / first for first, second in zip(*turns, strict=True))
    print(f"{count} documents: ONNX {onnx_ms:.3f} ms, Vespa export {vespa_ms:.3f} ms, ratio {ratio:.2f}")
    return int(ratio > ALLOWED_RATIO)


if __name__ == "__main__":
    sys.exit(main())
