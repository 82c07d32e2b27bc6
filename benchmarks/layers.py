#!/usr/bin/env python3
"""Race single matmuls and convolutions against the peers, at common shapes and at awkward ones.

A convolution is raced as the middle of three layers, with a 1x1 layer of 16 channels on each side, so that
every engine keeps its tensors in the layout that it prefers.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import race
from casefiles import write_case
from onnx import helper, numpy_helper

import graphkiln

MATMULS = [  # rows, depth, columns
    (1, 768, 3072),
    (16, 384, 1536),
    (128, 1536, 384),
    (197, 768, 2304),
    (1000, 64, 128),
    (7, 1001, 33),
    (333, 129, 257),
    (5000, 17, 10),
]
CONVOLUTIONS = [  # side, channels, outputs, kernel, stride, groups
    (56, 64, 64, 3, 1, 1),
    (14, 256, 256, 3, 1, 1),
    (28, 256, 256, 3, 2, 1),
    (56, 64, 256, 1, 1, 1),
    (56, 144, 144, 3, 1, 144),
    (37, 50, 70, 3, 1, 1),
    (29, 96, 96, 7, 1, 96),
    (28, 128, 128, 3, 1, 32),
    (45, 24, 40, 5, 2, 1),
]

rng = np.random.default_rng(0)


def write_folder(
    folder: Path, shape: tuple[int, ...], layers: list[tuple[str, tuple[int, ...], dict]]
) -> None:
    """Each layer is an operator, its weights' shape and its attributes, and is followed by a Relu."""
    nodes, weights = [], []
    for index, (operator, weight_shape, attributes) in enumerate(layers):
        nodes.append(helper.make_node(operator, [f"r{index}", f"w{index}"], [f"t{index + 1}"], **attributes))
        nodes.append(helper.make_node("Relu", [f"t{index + 1}"], [f"r{index + 1}"]))
        weights.append(numpy_helper.from_array(rng.standard_normal(weight_shape, np.float32), f"w{index}"))
    declared = helper.make_tensor_value_info("r0", onnx.TensorProto.FLOAT, ["rows", *shape[1:]])
    result = helper.make_tensor_value_info(f"r{len(layers)}", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "layers", [declared], [result], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder / "model.onnx")
    x = rng.standard_normal(shape, np.float32)
    write_case(folder, 0, {"r0": x}, graphkiln.compile(model, "ref").run({"r0": x}))


def cases() -> dict[str, tuple]:
    table: dict[str, tuple] = {
        f"matmul {m}x{k}x{n}": ((m, k), [("MatMul", (k, n), {})]) for m, k, n in MATMULS
    }
    for side, channels, outputs, kernel, stride, groups in CONVOLUTIONS:
        attributes = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, "group": groups}
        middle = "Conv", (outputs, channels // groups, kernel, kernel), attributes
        layers = [("Conv", (channels, 16, 1, 1), {}), middle, ("Conv", (16, outputs, 1, 1), {})]
        table[f"conv {side}² {channels}>{outputs} {kernel}x{kernel} /{stride} g{groups}"] = (
            (1, 16, side, side),
            layers,
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    engines = ["graphkiln", *race.PEERS]
    print(f"{'ms':34}" + "".join(f"{engine:>13}" for engine in engines) + "  speed-up")
    for name, (shape, layers) in cases().items():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GRAPHKILN_CACHE"] = folder
            write_folder(Path(folder), shape, layers)
            results = race.race(Path(folder), engines, threads, fast=False, rounds=3).values()
        ours, *peers = times = [np.nan if result.problem else result.latency * 1e3 for result in results]
        print(
            f"{name:34}" + "".join(f"{t:13.4f}" for t in times) + f"{np.nanmin(peers) / ours:10.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
