"""Lowers a program's precision in place, before it is compiled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import graphkiln
from graphkiln.compat.migraphx._programs import program, target
from graphkiln.errors import GraphkilnError


def quantize_fp16(prog: program, ins_names: Iterable[str] = ("all",)) -> None:
    _quantize(prog, "float16")


def quantize_bf16(prog: program, ins_names: Iterable[str] = ("all",)) -> None:
    _quantize(prog, "bfloat16")


def quantize_int8(
    prog: program,
    t: target,
    calibration: Iterable[Mapping[str, Any]] = (),
    ins_names: Iterable[str] = ("dot", "convolution"),
) -> None:
    _quantize(prog, "int8", map(_as_arrays, calibration))


def quantize_fp8(prog: program, t: target, calibration: Iterable[Mapping[str, Any]] = ()) -> None:
    _quantize(prog, "float8", [*map(_as_arrays, calibration)] or None)


def _as_arrays(sample: Mapping[str, Any]) -> Mapping[str, Any]:
    return {name: np.asarray(x) for name, x in sample.items()}


def _quantize(prog: program, mode: str, calibration: Iterable[Mapping[str, Any]] | None = None) -> None:
    if prog.is_compiled():
        raise GraphkilnError("a program must be quantised before it is compiled")
    prog._model = graphkiln.quantize(prog._source(), mode, calibration).SerializeToString()
