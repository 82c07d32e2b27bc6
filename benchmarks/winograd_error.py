#!/usr/bin/env python3
"""The error of one 3x3 convolution with and without Winograd's method, against float64."""

import numpy as np
import onnx

import graphkiln

GRAPH = """<ir_version: 10, opset_import: ["": 17]>
layer ({0}[1, {1}, {2}, {2}] x) => ({0}[1, {1}, {2}, {2}] y) {{ y = Conv<pads = [1, 1, 1, 1]>(x, w) }}"""


def convolve(x: np.ndarray, weights: np.ndarray, **options: object) -> np.ndarray:
    model = onnx.parser.parse_model(GRAPH.format("float" if x.itemsize == 4 else "double", *x.shape[1:]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(x.dtype), "w"))
    return graphkiln.compile(model, **options).run({"x": x})["y"]


rng = np.random.default_rng(0)
print("largest error, as a share of the largest value")
for side, channels in [(56, 64), (14, 256), (7, 512)]:
    x = rng.standard_normal((1, channels, side, side), np.float32)
    weights = rng.standard_normal((channels, channels, 3, 3), np.float32)
    exact = convolve(x.astype(np.float64), weights, target="ref")
    on, off = (
        abs(convolve(x, weights, winograd=use) - exact).max() / abs(exact).max() for use in (True, False)
    )
    print(f"{side}² x {channels}: {on:.1e} with Winograd, {off:.1e} without")
