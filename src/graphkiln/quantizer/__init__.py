"""`graphkiln.quantize`: from a float32 ONNX model to a standard one of lower precision."""

from __future__ import annotations

import os
import tempfile
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from pathlib import Path

import onnx

from graphkiln.compilation import compile
from graphkiln.errors import GraphkilnError, InputError, ModelError
from graphkiln.quantizer.activations import activations_of
from graphkiln.quantizer.calibration import Calibration, Samples, measure_ranges
from graphkiln.quantizer.layers import find_weights
from graphkiln.quantizer.protos import load
from graphkiln.quantizer.report import Report, layer_costs, output_errors
from graphkiln.quantizer.rewriting import rewritten
from graphkiln.quantizer.weights import OPSETS


def quantize(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    mode: str,
    calibration: Calibration | None = None,
    *,
    percentile: float | None = None,
    max_error: float | None = None,
    report: Callable[[Report], object] | None = None,
) -> onnx.ModelProto:
    """A copy of a float32 model with lower precision. It takes and gives the same types.

    Args:
        model: A file's path, its bytes, or a `ModelProto`.
        mode: "int8", "int8-dynamic", "int8-weights", "int4-weights", "float8", "float16" or "bfloat16".
        calibration: Typical inputs: an iterable of dicts of arrays, or a folder of `.npz` files. "int8" takes
            its ranges from them. So does "float8", which otherwise finds them on each run. Every mode
            measures its error on them.
        percentile: Such as 99.99, to leave outliers out of the ranges. By default they run from min to max.
        max_error: Keep the costliest layers in float32 until no output's relative error is above this.
        report: Is called with each output's error and each layer's cost. `print` shows them.
    """
    _check_options(mode, calibration is not None, percentile, max_error)
    original = load(model, OPSETS[mode])
    if not (weights := find_weights(original.graph)):
        raise ModelError("there is nothing to quantise: no MatMul, Gemm, Conv or Gather has float32 weights")
    with tempfile.TemporaryDirectory(prefix="graphkiln-") as spool:
        samples = None if calibration is None else Samples(calibration, Path(spool))
        measured = activations_of(original.graph, weights, mode)
        ranges = measure_ranges(original, list(measured), samples, percentile, mode) if samples else {}
        costs = layer_costs(weights, mode, ranges) if report or max_error is not None else {}
        reference = cache(lambda: compile(original))

        def variant(kept: int) -> onnx.ModelProto:
            in_float = set(list(costs)[:kept])
            return rewritten(original, [x for x in weights if x.name not in in_float], mode, ranges)

        @cache
        def errors(kept: int) -> dict[str, float]:
            return output_errors(reference(), compile(variant(kept)), samples) if samples else {}

        def is_within_bound(kept: int) -> bool:
            return max_error is None or all(error <= max_error for error in errors(kept).values())

        kept = 0 if is_within_bound(0) else bisect_left(range(len(weights)), True, 1, key=is_within_bound)
        if report:
            report(Report(errors(kept), costs, tuple(costs)[:kept]))
        return variant(kept)


def _check_options(mode: str, has_samples: bool, percentile: float | None, max_error: float | None) -> None:
    if not isinstance(mode, str) or mode not in OPSETS:
        raise GraphkilnError(f"unknown mode {mode!r}; choose from {', '.join(OPSETS)}")
    if percentile is not None and not (isinstance(percentile, int | float) and 50 < percentile <= 100):
        raise GraphkilnError(f"percentile must be above 50 and at most 100, not {percentile!r}")
    if max_error is not None and not (isinstance(max_error, int | float) and max_error >= 0):
        raise GraphkilnError(f"max_error must be a number that is not negative, not {max_error!r}")
    if not has_samples and (mode == "int8" or max_error is not None):
        needy = "int8" if mode == "int8" else "max_error"
        raise InputError(f"{needy} needs calibration data: some typical inputs, or a folder of .npz files")
