"""Programs: parsed from ONNX or built by hand, then compiled, run and saved."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import graphkiln
from graphkiln.compat.migraphx._building import module
from graphkiln.compat.migraphx._values import DynamicDimension, argument, shape, shape_of, shape_with
from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.frontends.onnx import read_model
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program

Path = str | os.PathLike[str]


class target(NamedTuple):
    name: str


def get_target(name: str) -> target:
    return target(Options(name).checked().target)


class program:
    def __init__(self) -> None:
        self._module: module | None = module()
        self._model: Path | bytes | None = None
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
            self._compiled = graphkiln.compile(source, t.name, shapes=self._pinned, winograd=fast_math)

    def is_compiled(self) -> bool:
        return self._compiled is not None

    def run(self, params: Mapping[str, Any]) -> list[argument]:
        compiled, arrays = self._ready(), dict(params)
        for name, spec in compiled.inputs.items():
            if spec.shape == () and np.shape(arrays.get(name, 0)) == (1,):  # MIGraphX has no rank 0
                arrays[name] = arrays[name][0]
        return [argument(result) for result in compiled.run(arrays).values()]

    def _source(self) -> Any:
        return self._model or self.get_main_module()._model()

    def _ready(self) -> Program:
        if self._compiled is None:
            self.compile(target("cpu"))
        assert self._compiled
        return self._compiled

    def __repr__(self) -> str:
        return f"<program {self.get_parameter_shapes()} -> {self.get_output_shapes()}>"


def parse_onnx(
    filename: Path | bytes,
    default_dim_value: int = 0,
    default_dyn_dim_value: DynamicDimension | None = None,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    map_dyn_input_dims: Mapping[str, Sequence[DynamicDimension]] | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    max_loop_iterations: int = 10,
    limit_max_iterations: int = 65535,
    dim_params: Mapping[str, DynamicDimension] | None = None,
) -> program:
    """As in MIGraphX, an axis that the model leaves open is 1 unless an argument says otherwise."""
    _refuse_mxr(filename)
    default = default_dyn_dim_value or _fixed(default_dim_value or 1)
    given = {name: list(map(_fixed, sizes)) for name, sizes in (map_input_dims or {}).items()}
    given |= {name: list(axes) for name, axes in (map_dyn_input_dims or {}).items()}
    specs = {name: spec for name, spec in read_model(filename, _sizes(given)).inputs.items() if spec.required}

    def range_of(axis: int | str) -> DynamicDimension:
        return _fixed(axis) if isinstance(axis, int) else (dim_params or {}).get(axis, default)

    ranges = {name: given.get(name) or list(map(range_of, spec.shape or ())) for name, spec in specs.items()}
    parsed = program()
    parsed._module, parsed._pinned = None, _sizes(ranges)
    parsed._model = os.path.abspath(filename) if isinstance(filename, str | os.PathLike) else filename
    parsed._parameters = {name: shape_with(specs[name].dtype, axes) for name, axes in ranges.items()}
    return parsed


def parse_onnx_buffer(filename: bytes, *arguments: Any, **keywords: Any) -> program:
    return parse_onnx(bytes(filename), *arguments, **keywords)


def save(p: program, filename: Path, format: str = "msgpack") -> None:
    """It writes a `.kiln` file, whatever the `format`."""
    _refuse_mxr(filename)
    p._ready().save(filename)


def load(filename: Path, format: str = "msgpack") -> program:
    _refuse_mxr(filename)
    loaded = program()
    loaded._module, loaded._compiled = None, graphkiln.load(filename)
    loaded._parameters = {name: shape_of(spec) for name, spec in loaded._compiled.inputs.items()}
    return loaded


def _refuse_mxr(filename: Path | bytes) -> None:
    if not isinstance(filename, bytes) and str(filename).lower().endswith(".mxr"):
        raise ModelError(f"{filename}: .mxr is MIGraphX's own format; use an ONNX model or a .kiln file")


def _fixed(size: int) -> DynamicDimension:
    if size < 0:
        raise ModelError(f"a size cannot be {size}; an axis that varies goes in map_dyn_input_dims")
    return DynamicDimension(size, size)


def _sizes(ranges: Mapping[str, Sequence[DynamicDimension]]) -> dict[str, list[int | None]]:
    return {name: [x.min if x.is_fixed() else None for x in axes] for name, axes in ranges.items()}
