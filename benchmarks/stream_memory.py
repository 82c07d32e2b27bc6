#!/usr/bin/env python3
"""Check that a decoder's stream takes little more memory than its cache, and compiles only once. Linux only.

It reads one token at a time. Memory is what the process has gained since the program was loaded.
"""

from __future__ import annotations

import argparse
import logging
import logging.handlers
import subprocess
import sys
import time

import numpy as np
from measuring import status_mib

import graphkiln

LIMIT = 1.3
LENGTHS = (400, 1000, 2000, 4000)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX decoder with `past_key_values` and `position_ids`")
    model = parser.parse_args().model
    # Another process compiles, so that the stream cannot hide in memory that the compiler has freed.
    subprocess.run(
        [sys.executable, "-c", "import sys, graphkiln; graphkiln.compile(sys.argv[1])", model], check=True
    )
    program = graphkiln.compile(model)
    caches = {name: spec for name, spec in program.inputs.items() if name.startswith("past_key_values")}
    feedback = {name: name.replace("past_key_values", "present") for name in caches}
    given = {name: np.zeros((1, x.shape[1], 0, x.shape[3]), x.dtype) for name, x in caches.items()}
    logging.getLogger("graphkiln").setLevel(logging.INFO)
    logging.getLogger("graphkiln").addHandler(log := logging.handlers.BufferingHandler(max(LENGTHS)))

    step, before, ratios, token = program.with_feedback(feedback), status_mib("RssAnon"), [], 1
    print(f"{'tokens':>6} {'cache, MiB':>11} {'gained, MiB':>12} {'ratio':>6} {'step, ms':>9}")
    for length in range(1, max(LENGTHS) + 1):
        given |= {"input_ids": np.array([[token]]), "position_ids": np.array([[length - 1]])}
        start = time.perf_counter()
        results = step(given | {"attention_mask": np.ones((1, length), np.int64)})
        seconds, token, given = time.perf_counter() - start, results["logits"].argmax(), {}
        if length == 1:
            log.flush()
        if length in LENGTHS:
            cache = sum(results[x].nbytes for x in feedback.values()) / 2**20
            gained = status_mib("RssAnon") - before
            ratios.append(gained / cache)
            print(f"{length:6} {cache:11.1f} {gained:12.1f} {ratios[-1]:6.2f} {seconds * 1e3:9.1f}")
    print(f"worst memory over the cache: {max(ratios):.2f}; later compilations: {len(log.buffer)}")
    return int(max(ratios) > LIMIT or bool(log.buffer))


if __name__ == "__main__":
    sys.exit(main())
