"""The public entry points."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphkiln.options import Options
from graphkiln.runtime.program import Program

if TYPE_CHECKING:
    from onnx import ModelProto


def compile(
    model: str | os.PathLike[str] | bytes | ModelProto,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
) -> Program:
    from graphkiln.compiler import build_program
    from graphkiln.frontends.onnx import read_model

    source = read_model(model, shapes)
    return build_program(source.inputs, source.outputs, source.lower, Options(target, threads).checked())
