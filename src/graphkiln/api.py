"""`graphkiln.compile`. A start from the cache imports neither `onnx` nor the compiler."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from graphkiln.errors import ModelError
from graphkiln.options import Options
from graphkiln.runtime.cache import Slot
from graphkiln.runtime.digests import identity
from graphkiln.runtime.entries import Entry
from graphkiln.runtime.native import NativeExecutable
from graphkiln.runtime.program import Executable, Program, Tensors

if TYPE_CHECKING:
    from onnx import ModelProto

    from graphkiln.frontends.onnx import Source

Shapes = Mapping[str, Sequence[int | str | None]]

_KEPT_MODEL_BYTES = 1 << 20


def compile(
    model: str | os.PathLike[str] | bytes | ModelProto,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    *,
    cpu: str | None = None,
    winograd: bool = True,
) -> Program:
    """Compile an ONNX model, or load what an earlier call compiled from the cache.

    Args:
        model: A file's path, its bytes, or a `ModelProto`, which is not cached.
        target: "cpu" for native code, or "ref" for the NumPy reference.
        threads: How many threads a run may use. By default, one for each core that the process may use.
        shapes: Pins dynamic axes, as in `{"input_ids": (1, 128)}`. The axes that are left work at any size.
        cpu: The instruction set, such as "x86-64-v3". By default, the best that this machine has.
        winograd: Whether 3x3 convolutions may use Winograd's method, which is quicker and rounds more.
    """
    options = Options(target, threads, cpu, winograd).checked()
    slot = _cache_slot(model, shapes, options)
    if slot is None:
        return _compile(_read(model, shapes), options)
    if (entry := slot.load()) is None:
        with slot.filling():
            if (entry := slot.load()) is None:
                source = _read(model, shapes)
                program = _compile(source, options)
                if not (source.cacheable and isinstance(program._usual, NativeExecutable)):
                    return program
                entry = slot.store(Entry(program._usual.artifact, source.inputs), source.files)
    code = NativeExecutable(entry.artifact, threads)
    return Program(entry.declared_inputs, code.outputs, code, _VariantCompiler(model, shapes, options))


class _VariantCompiler:
    """Reads the model again when a variant is needed, so that its weights are not held twice until then."""

    def __init__(self, model: Any, shapes: Shapes | None, options: Options) -> None:
        self._model, self._shapes, self._options = model, shapes and dict(shapes), options
        if isinstance(model, str | os.PathLike):
            self._model = os.path.abspath(model)
            self._identity, self._copy = identity(self._model), None
            if os.path.getsize(model) <= _KEPT_MODEL_BYTES:
                with open(model, "rb") as file:
                    self._copy = file.read()

    def __call__(self, example: Tensors) -> Executable:
        from graphkiln.compiler import build

        return build(_read(self._current_model(), self._shapes).lower(example), self._options)

    def _current_model(self) -> str | bytes:
        with suppress(OSError):
            if isinstance(self._model, bytes) or identity(self._model) == self._identity:
                return self._model
        if self._copy is None:
            raise ModelError(
                f"these inputs need other code, but {self._model} has changed since it was compiled"
            )
        return self._copy


def _cache_slot(model: Any, shapes: Shapes | None, options: Options) -> Slot | None:
    if options.target != "cpu":
        return None
    with suppress(OSError, TypeError, ValueError):  # the reader explains what is wrong
        pinned = shapes and {name: list(shape) for name, shape in dict(shapes).items()}
        registry = sys.modules.get("graphkiln.frontends.onnx.registry")  # users may replace an operator
        settings = options.chosen_cpu, bool(options.winograd), pinned, sorted(getattr(registry, "CUSTOM", ()))
        if isinstance(model, str | os.PathLike):
            return Slot(os.fsdecode(model), settings)
        if isinstance(model, bytes):
            return Slot(model, settings)
    return None


def _read(model: Any, shapes: Shapes | None) -> Source:
    from graphkiln.frontends.onnx import read_model

    return read_model(model, shapes)


def _compile(source: Source, options: Options) -> Program:
    from graphkiln.compiler import build_program

    return build_program(source.inputs, source.outputs, source.lower, options)
