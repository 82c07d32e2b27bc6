"""Programs: parsed from ONNX or built by hand, then compiled, run and saved."""

from __future__ import annotations

import os
import pathlib
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import graphkiln
from graphkiln.compat.migraphx._building import module
from graphkiln.compat.migraphx._values import argument, shape, shape_of
from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.frontends.onnx import read_model
from graphkiln.ir import format_graph
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program

Path = str | os.PathLike[str]

_BUFFER_FILE = "buffer.kiln"


class target(NamedTuple):
    name: str


def get_target(name: str) -> target:
    return target(Options(name).checked().target)


class program:
    def __init__(self) -> None:
        self._module: module | None = module()
        self._model: Any = None  # a path, bytes or a `ModelProto`
        self._pinned: dict[str, list[int | None]] | None = None
        self._parameters: dict[str, shape] = {}
        self._compiled: Program | None = None

    def get_main_module(self) -> module:
        if self._module is None:
            raise GraphkilnError("only a program that is built by hand has a module")
        return self._module

    def get_parameter_names(self) -> list[str]:
        return list(self.get_parameter_shapes())

    def get_parameter_shapes(self) -> dict[str, shape]:
        return dict(self._module._parameters if self._module else self._parameters)

    def get_output_shapes(self) -> list[shape]:
        known = self._compiled or read_model(self._source(), self._pinned).lower()
        return [shape_of(spec) for spec in known.outputs.values()]

    def compile(
        self, t: target, offload_copy: bool = True, fast_math: bool = True, exhaustive_tune: bool = False
    ) -> None:
        """Without `fast_math`, convolutions do not use Winograd's method. A loaded program stays as it is."""
        if self._module or self._model:
            source = self._source()
            self._compiled = graphkiln.compile(
                source, t.name, shapes=self._pinned, winograd=fast_math, tune=exhaustive_tune
            )

    def is_compiled(self) -> bool:
        return self._compiled is not None

    def run(self, params: Mapping[str, Any]) -> list[argument]:
        compiled, arrays = self._ready(), dict(params)
        for name, spec in compiled.inputs.items():
            if spec.shape == () and np.shape(arrays.get(name, 0)) == (1,):  # MIGraphX has no rank 0
                arrays[name] = arrays[name][0]
        return [argument(result) for result in compiled.run(arrays).values()]

    def print(self) -> None:
        """The graph as it was read, in graphkiln's own notation."""
        has_source = self._module or self._model
        print(format_graph(read_model(self._source(), self._pinned).lower().graph) if has_source else self)

    def _source(self) -> Any:
        return self._model or self.get_main_module()._model()

    def _ready(self) -> Program:
        if self._compiled is None:
            self.compile(target("cpu"))
        assert self._compiled
        return self._compiled

    def __repr__(self) -> str:
        return f"<program {self.get_parameter_shapes()} -> {self.get_output_shapes()}>"


def save(p: program, filename: Path, format: str = "msgpack") -> None:
    """It writes a `.kiln` file, whatever the `format`."""
    refuse_mxr(filename)
    p._ready().save(filename)


def load(filename: Path, format: str = "msgpack") -> program:
    refuse_mxr(filename)
    loaded = program()
    loaded._module, loaded._compiled = None, graphkiln.load(filename)
    loaded._parameters = {name: shape_of(spec) for name, spec in loaded._compiled.inputs.items()}
    return loaded


def save_buffer(p: program) -> bytes:
    """The contents of a `.kiln` file."""
    with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
        save(p, path := pathlib.Path(folder, _BUFFER_FILE))
        return path.read_bytes()


def load_buffer(b: bytes) -> program:
    """A program maps its file, so the file lasts as long as it does."""
    folder = tempfile.TemporaryDirectory(prefix="graphkiln-", ignore_cleanup_errors=True)
    (path := pathlib.Path(folder.name, _BUFFER_FILE)).write_bytes(b)
    try:
        loaded = load(path)
    except GraphkilnError:
        folder.cleanup()
        raise
    weakref.finalize(loaded._compiled, folder.cleanup)
    return loaded


def refuse_mxr(filename: Path | bytes) -> None:
    if not isinstance(filename, bytes) and str(filename).lower().endswith(".mxr"):
        raise ModelError(f"{filename}: .mxr is MIGraphX's own format; use an ONNX model or a .kiln file")
