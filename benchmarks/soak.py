#!/usr/bin/env python3
"""Check that a long-lived process keeps its memory flat, and uses no CPU while it is idle. Linux only.

Memory is read after the first tenth of a part's work, and at its end.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import psutil

import graphkiln

MOST_GROWTH_MIB = 4  # the heap comes and goes by a huge page, which is 2
MOST_IDLE_SHARE = 0.001
WIDTH, LONGEST = 32, 100

# It has an arena, work for the pool, and an output whose size depends on data.
MODEL = f"""
<ir_version: 10, opset_import: ["": 21]>
soak (float[batch, tokens, {WIDTH}] x) => (float[batch, tokens, {WIDTH}] y, int64[3, found] places) {{
    h = MatMul(x, w)
    y = Softmax(h)
    limit = Constant<value_float = 0.9>()
    large = Greater(y, limit)
    places = NonZero(large)
}}
"""
LAYER = """
<ir_version: 10, opset_import: ["": 21]>
layer (float[n, {width}] x) => (float[n, {width}] y) {{ y = Mul(x, w) }}
"""

random = np.random.default_rng(0)


def compiled(text: str, weight_shape: tuple[int, ...]) -> graphkiln.Program:
    model = onnx.parser.parse_model(text)
    weights = random.standard_normal(weight_shape, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return graphkiln.compile(model, threads=2)


def resident_mib() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def stays_flat(what: str, count: int, step: Callable[[int], object]) -> bool:
    for number in range(count):
        if number == count // 10:
            before = resident_mib()
        step(number)
    after = resident_mib()
    print(f"{count:>9,} {what:30} {before:6.1f} MiB, then {after:6.1f} MiB", flush=True)
    return after - before <= MOST_GROWTH_MIB


def runs() -> bool:
    program, x = compiled(MODEL, (WIDTH, WIDTH)), random.standard_normal((1, 4, WIDTH), np.float32)
    return stays_flat("runs", 1_000_000, lambda _: program.run({"x": x}))


def shapes() -> bool:
    program = compiled(MODEL, (WIDTH, WIDTH))
    x = random.standard_normal((LONGEST, LONGEST, WIDTH), np.float32)
    sizes = random.permutation(list(np.ndindex(LONGEST, LONGEST))) + 1
    return stays_flat("distinct shapes", len(sizes), lambda n: program.run({"x": x[*map(slice, sizes[n])]}))


def programs() -> bool:
    def compile_and_run(number: int) -> None:
        width = 10_000 + number  # so that no two have the same code
        compiled(LAYER.format(width=width), (width,)).run({"x": np.ones((8, width), np.float32)})

    return stays_flat("programs compiled and dropped", 500, compile_and_run)


def idle(seconds: int = 3) -> bool:
    program = compiled(MODEL, (WIDTH, WIDTH))
    program.run({"x": np.ones((LONGEST, LONGEST, WIDTH), np.float32)})
    start = time.process_time()
    time.sleep(seconds)
    used = time.process_time() - start
    print(f"{seconds:>9} {'idle seconds after a run':30} {used * 1e3:6.1f} ms of CPU", flush=True)
    return used / seconds <= MOST_IDLE_SHARE


PARTS = {part.__name__: part for part in (runs, shapes, programs, idle)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh_process:
        failed = [name for name in parser.parse_args().only if not fresh_process.submit(PARTS[name]).result()]
    print(f"failed: {', '.join(failed)}" if failed else "all within the limits")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
