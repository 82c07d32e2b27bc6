#!/usr/bin/env python3
"""Check that the time to compile grows in step with a graph's size, wherever in a model its nodes are.

Each graph is compiled at a tenth of its size, and whole. The growth is in processor time for each node, and
1.5 is the limit.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import graphkiln

LIMIT = 1.5
WIDTH = 16
LAYER_NODES = 5

Nodes = list[onnx.NodeProto]


def layers(count: int, source: str, result: str) -> Nodes:
    """A residual network of this many nodes, which is as deep as it is large."""
    nodes, x = [], source
    for layer in range(count // LAYER_NODES):
        product, biased, active, added, normal = (f"{part}{layer}" for part in "pbasn")
        nodes += [
            helper.make_node("MatMul", [x, f"w{layer}"], [product]),
            helper.make_node("Add", [product, "bias"], [biased]),
            helper.make_node("Tanh", [biased], [active]),
            helper.make_node("Add", [active, x], [added]),
            helper.make_node("Softmax", [added], [normal]),
        ]
        x = normal
    return [*nodes, helper.make_node("Identity", [x], [result])]


def at_top_level(count: int) -> Nodes:
    return layers(count, "x", "y")


def in_a_branch(count: int) -> Nodes:
    then = helper.make_graph(layers(count, "x", "a"), "then", [], [rows("a")])
    otherwise = helper.make_graph([helper.make_node("Neg", ["x"], ["b"])], "else", [], [rows("b")])
    return [helper.make_node("If", ["flag"], ["y"], then_branch=then, else_branch=otherwise)]


def in_a_loop(count: int) -> Nodes:
    nodes = [*layers(count, "old", "new"), helper.make_node("Identity", ["going"], ["goes_on"])]
    inputs = [scalar("trip", TensorProto.INT64), scalar("going", TensorProto.BOOL), rows("old")]
    body = helper.make_graph(nodes, "body", inputs, [scalar("goes_on", TensorProto.BOOL), rows("new")])
    return [helper.make_node("Loop", ["trips", "flag", "x"], ["y"], body=body)]


def rows(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", WIDTH])


def scalar(name: str, element_type: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type, [])


def seconds_to_compile(arrange: Callable[[int], Nodes], count: int) -> float:
    random = np.random.default_rng(0)
    shapes = {f"w{layer}": (WIDTH, WIDTH) for layer in range(count // LAYER_NODES)} | {"bias": (WIDTH,)}
    weights = [numpy_helper.from_array(random.random(x, np.float32), name) for name, x in shapes.items()]
    inputs = [rows("x"), scalar("flag", TensorProto.BOOL), scalar("trips", TensorProto.INT64)]
    graph = helper.make_graph(arrange(count), "layers", inputs, [rows("y")], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    start = time.process_time()
    graphkiln.compile(model)
    return time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="?", default=50_000)
    large = parser.parse_args().nodes
    small, worst = large // 10, 0.0
    os.environ["GRAPHKILN_CACHE"] = os.devnull  # no cache
    seconds_to_compile(at_top_level, LAYER_NODES)  # imports the compiler
    print(f"{'':14}{small:>10,} nodes{large:>10,} nodes{'growth':>8}")
    for arrange in (at_top_level, in_a_branch, in_a_loop):
        before, after = (seconds_to_compile(arrange, count) for count in (small, large))
        growth = (after / large) / (before / small)
        worst = max(worst, growth)
        print(
            f"{arrange.__name__.replace('_', ' '):14}{before:14.1f} s{after:14.1f} s{growth:8.2f}", flush=True
        )
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
