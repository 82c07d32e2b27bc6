#!/usr/bin/env python3
"""Time single operators beside ONNX Runtime, with fixed and with open axes, by one thread's least time.

Each ratio is graphkiln's time over ONNX Runtime's, so lower is better. Results are compared too.
"""

from __future__ import annotations

import argparse
import re
import sys
import time
from functools import lru_cache

import numpy as np
import onnx
from measuring import durations, in_turns
from onnx import helper, numpy_helper
from operator_cases import CASES, Case, Random
from peers import onnxruntime_session

import graphkiln

OPSET, LATER_OPERATORS = 21, {"Attention": 23, "RMSNormalization": 23, "RotaryEmbedding": 23}
RANDOM = ("Bernoulli", "Multinomial", "RandomNormalLike", "RandomUniformLike")
ROUNDS, SECONDS_PER_ROUND = 3, 0.005


def model_of(case: Case, is_open: bool) -> bytes:
    """With `is_open`, every axis of every input is left open."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(case.operands)]
    inputs, constants = [], []
    for name, x in zip(names, case.operands, strict=True):
        if isinstance(x, Random):
            shape = [None] * len(x.shape) if is_open else x.shape
            inputs.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), shape)
            )
        elif name:
            constants.append(numpy_helper.from_array(np.asarray(x), name))
    node = helper.make_node(case.operator, names, [f"y{n}" for n in range(case.outputs)], **case.attributes)
    graph = helper.make_graph(
        [node], "case", inputs, [onnx.ValueInfoProto(name=y) for y in node.output], constants
    )
    opset = helper.make_opsetid("", LATER_OPERATORS.get(case.operator, OPSET))
    return helper.make_model(graph, opset_imports=[opset], ir_version=10).SerializeToString()


@lru_cache(maxsize=64)  # a model with open axes serves several cases
def compiled(model: bytes) -> graphkiln.Program:
    return graphkiln.compile(onnx.load_from_string(model), threads=1)


def race(case: Case) -> tuple[float, float, float]:
    """Seconds: ONNX Runtime's, then graphkiln's with fixed axes and with open ones."""
    rng = np.random.default_rng(0)
    feed = {f"x{n}": x.array(rng) for n, x in enumerate(case.operands) if isinstance(x, Random)}
    session = onnxruntime_session(model_of(case, False), threads=1)
    programs = [compiled(model_of(case, is_open)) for is_open in (False, True)]
    expected = session.run(None, feed)
    for program in programs if case.operator not in RANDOM else ():
        for got, want in zip(program.run(feed).values(), expected, strict=True):
            slack = 1 if "Q" in case.operator else 1e-3 * np.abs(want).max()  # quantisers differ at ties
            if not np.allclose(got, want, rtol=1e-3, atol=slack):
                sys.exit(f"{case.label}: the results differ")
    runs = [lambda: session.run(None, feed), *(lambda p=p: p.run(feed) for p in programs)]
    turns = in_turns(runs, lambda run: min(durations(run, SECONDS_PER_ROUND, time.thread_time)), ROUNDS)
    return tuple(map(min, turns))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression to find in a row's name")
    parser.add_argument(
        "--max-slower", type=float, default=1.3, metavar="RATIO", help="mark the rows over this"
    )
    args = parser.parse_args()
    cases = [case for case in CASES if re.search(args.filter, case.label)]
    if not cases:
        parser.error(f"no row's name matches {args.filter!r}")
    print(f"{'ORT ms':>8} {'fixed':>6} {'open':>6}")
    ratios = {}
    for case in cases:
        theirs, *ours = race(case)
        ratios[case.label] = max(ours) / theirs
        mark = "!" if ratios[case.label] > args.max_slower else " "
        print(
            f"{theirs * 1e3:8.3f} {ours[0] / theirs:6.2f} {ours[1] / theirs:6.2f} {mark} {case.label}",
            flush=True,
        )
    slow, worst = sum(ratio > args.max_slower for ratio in ratios.values()), max(ratios, key=ratios.get)
    print(f"{slow} of {len(ratios)} rows are over {args.max_slower}; worst: {worst}, at {ratios[worst]:.1f}")
    return int(slow > 0)


if __name__ == "__main__":
    sys.exit(main())
