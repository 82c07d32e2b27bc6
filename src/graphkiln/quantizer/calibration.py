"""Measures the ranges of activations, holding one sample at a time."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from graphkiln.compilation import compile
from graphkiln.errors import InputError
from graphkiln.ir import Array
from graphkiln.quantizer.protos import replaced
from graphkiln.quantizer.weights import FLOAT8, LARGEST_FLOAT8, LEAST_SCALE, to_float8
from graphkiln.runtime.program import Program, Tensors
from graphkiln.support.files import read_arrays
from graphkiln.support.progress import showing_progress

Calibration: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_BINS = 4096


class Samples:
    """Can be run many times over. An iterable is read once, and waits in the `spool` folder."""

    def __init__(self, calibration: Calibration, spool: Path) -> None:
        self._is_spooled = not isinstance(calibration, str | os.PathLike)
        if isinstance(calibration, str | os.PathLike):
            path = Path(calibration)
            self._files = [path] if path.is_file() else sorted(path.glob("*.npz"))
            if not self._files:
                raise InputError(
                    f"calibration folder {path} {'has no .npz files' if path.exists() else 'is missing'}"
                )
            return
        if not isinstance(calibration, Iterable):
            raise InputError(f"calibration is a folder or an iterable, not a {type(calibration).__name__}")
        self._files = []
        for index, sample in enumerate([calibration] if isinstance(calibration, Mapping) else calibration):
            if not isinstance(sample, Mapping):
                raise InputError(
                    f"calibration sample {index} is a {type(sample).__name__}, not a dict of arrays"
                )
            self._files.append(spool / str(index))
            self._files[-1].write_bytes(pickle.dumps(dict(sample)))
        if not self._files:
            raise InputError("the calibration data is empty")

    def results(self, activity: str, *programs: Program) -> Iterator[list[Tensors]]:
        """For each sample, what each program makes of it."""
        with showing_progress(f"{activity} on {len(self._files)} samples"):
            for file in self._files:
                sample = pickle.loads(file.read_bytes()) if self._is_spooled else _read(file)
                try:
                    results = [program.run(sample) for program in programs]
                except InputError as error:
                    name = file.name if self._is_spooled else file
                    raise InputError(f"calibration sample {name}: {error}") from None
                yield results


def _read(file: Path) -> Tensors:
    if not isinstance(arrays := read_arrays(str(file)), dict):
        raise InputError(f"{file} holds one array with no name; calibration needs .npz files")
    return arrays


class Range(NamedTuple):
    """How an activation maps to the type of its zero point, and the relative error that this gives it."""

    scale: float
    zero_point: Array
    error: float


def measure_ranges(
    model: onnx.ModelProto, names: Sequence[str], samples: Samples, percentile: float | None, mode: str
) -> dict[str, Range]:
    """One pass finds the extremes, and a second fills a histogram between them."""
    if not names:
        return {}
    probed = replaced(model)
    del probed.graph.output[:]
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    program, extremes = compile(probed), dict.fromkeys(names, (0.0, 0.0))
    for (values,) in samples.results("finding ranges", program):
        for name, x in values.items():
            low, high = extremes[name]
            extremes[name] = float(x.min(initial=low)), float(x.max(initial=high))
            if not np.isfinite(extremes[name]).all():
                raise InputError(f"the calibration data makes {name!r} NaN or infinite")
    edges = {
        name: np.linspace(low, high if high > low else 1, _BINS + 1) for name, (low, high) in extremes.items()
    }
    counts = {name: np.zeros(_BINS, np.int64) for name in names}
    for (values,) in samples.results("counting values", program):
        for name, x in values.items():
            low, high = edges[name][[0, -1]]
            bins = ((x.ravel() - low) * (_BINS / (high - low))).astype(np.intp)
            counts[name] += np.bincount(bins.clip(0, _BINS - 1), minlength=_BINS)
    return {name: _range_of(edges[name], counts[name], percentile, mode) for name in names}


def _range_of(edges: Array, counts: Array, percentile: float | None, mode: str) -> Range:
    """It always holds 0, which padding needs."""
    totals = counts.cumsum()
    tail = totals[-1] * (1 - (percentile or 100) / 100)
    low = min(edges[np.searchsorted(totals, tail)], 0)
    high = max(edges[min(np.searchsorted(totals, totals[-1] - tail) + 1, _BINS)], 0)
    centres = (edges[:-1] + edges[1:]) / 2
    if mode == "float8":
        scale, zero_point = max(max(-low, high) / LARGEST_FLOAT8, LEAST_SCALE), np.zeros((), FLOAT8.numpy)
        restored = to_float8(centres / scale).astype(np.float64) * scale
    else:
        scale = max((high - low) / 255, LEAST_SCALE)
        zero_point = np.array(zero := round(-low / scale), np.uint8)
        restored = np.rint(centres / scale).clip(-zero, 255 - zero) * scale
    noise, signal = counts @ (restored - centres) ** 2, counts @ centres**2
    return Range(float(scale), zero_point, float(np.sqrt(noise / signal)) if signal else 0.0)
