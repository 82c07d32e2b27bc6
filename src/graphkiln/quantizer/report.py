"""What quantising costs in accuracy."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.ir import Array
from graphkiln.quantizer.calibration import Range, Samples
from graphkiln.quantizer.layers import Weight
from graphkiln.quantizer.weights import rounded
from graphkiln.runtime.program import Program

_LAYERS_SHOWN = 5


@dataclass(frozen=True)
class Report:
    """An error is relative: the norm of the difference from float32, over the norm of the float32 values."""

    outputs: Mapping[str, float]  # on the calibration data, so empty without any
    layers: Mapping[str, float]  # by the name of their weights, costliest first
    kept_in_float: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"{error:8.2%}  output {name}" for name, error in self.outputs.items()]
        for name, cost in list(self.layers.items())[: len(self.kept_in_float) + _LAYERS_SHOWN]:
            lines.append(f"{cost:8.2%}  layer {name}{' (kept in float32)' * (name in self.kept_in_float)}")
        return "\n".join(["   error", *lines])


def layer_costs(weights: Sequence[Weight], mode: str, ranges: Mapping[str, Range]) -> dict[str, float]:
    """The error that rounding gives a layer's weights and its input, taken as independent."""
    costs = {}
    for weight in weights:
        of_weights = _relative(_squares(rounded(weight, mode).restored(), weight.array))
        inputs = (ranges[layer.input[0]].error for layer in weight.layers if layer.input[0] in ranges)
        costs[weight.name] = math.hypot(of_weights, max(inputs, default=0))
    return dict(sorted(costs.items(), key=lambda item: -item[1]))


def output_errors(reference: Program, quantised: Program, samples: Samples) -> dict[str, float]:
    """Of the outputs that are numeric tensors. One whose shape changes has an infinite error."""
    totals: defaultdict[str, Array] = defaultdict(lambda: np.zeros(2))
    for expected, actual in samples.results("measuring errors", reference, quantised):
        for name, want in expected.items():
            if isinstance(want, np.ndarray) and want.dtype != object:
                totals[name] += (
                    _squares(actual[name], want) if actual[name].shape == want.shape else (np.inf, 1)
                )
    return {name: _relative(total) for name, total in totals.items()}


def _squares(actual: Array, expected: Array) -> Array:
    finite = np.isfinite(expected)
    actual, expected = (x[finite].astype(np.float32, copy=False) for x in (actual, expected))
    return np.array([np.einsum("i,i", x, x, dtype=np.float64) for x in (actual - expected, expected)])


def _relative(squares: Array) -> float:
    noise, signal = squares
    return math.sqrt(noise / signal) if signal else math.inf if noise else 0.0
