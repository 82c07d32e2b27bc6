"""Programs from ONNX and TensorFlow models."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

from graphkiln.compat._external_data import load_proto, reader_for
from graphkiln.compat.migraphx._programs import Path, program, refuse_mxr
from graphkiln.compat.migraphx._values import DynamicDimension, shape_with
from graphkiln.errors import ModelError
from graphkiln.frontends.onnx import read_model
from graphkiln.frontends.onnx.loading import embed_data
from graphkiln.frontends.onnx.registry import CUSTOM, IMPORTERS, load_importers
from graphkiln.support.foreign_formats import FROZEN_GRAPH, TensorFlowModel, tensorflow_model

P = ParamSpec("P")

_DIM_PARAMS_PLACE = 3  # among the arguments of MIGraphX's `parse_onnx`
_DEBUG_SYMBOLS_PLACE = 10
_DATA_PATH_PLACE = 6  # among those of its `parse_onnx_buffer`, after the model


def get_onnx_operators() -> list[str]:
    load_importers()
    return sorted({operator for _, operator in (*IMPORTERS, *CUSTOM)})


def _in_either_order(parse: Callable[P, program]) -> Callable[P, program]:
    """MIGraphX has moved `dim_params` from last to fourth. What the arguments hold shows which is meant."""

    @functools.wraps(parse)
    def call(*arguments: Any, **keywords: Any) -> program:
        before, rest = arguments[:_DIM_PARAMS_PLACE], arguments[_DIM_PARAMS_PLACE:_DEBUG_SYMBOLS_PLACE]
        if rest and (_starts_with_dim_params(*rest[:3]) or "map_input_dims" in keywords):
            arguments, keywords["dim_params"] = (*before, *rest[1:]), rest[0]
        return parse(*arguments, **keywords)

    return call


def _starts_with_dim_params(first: Any, second: Any = None, third: Any = None) -> bool:
    has_ranges_by_name = any(isinstance(x, DynamicDimension) for x in (first or {}).values())
    has_sizes_next = any(
        not isinstance(x, DynamicDimension) for axes in (second or {}).values() for x in axes
    )
    return has_ranges_by_name or has_sizes_next or isinstance(third, Mapping)


@_in_either_order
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
    *,
    external_data_path: str = "",
    use_debug_symbols: bool = False,
) -> program:
    """As in MIGraphX, an axis that the model leaves open is 1 unless an argument says otherwise."""
    refuse_mxr(filename)
    model: Any = filename
    if external_data_path:
        model = embed_data(load_proto(filename), reader_for(filename, external_data_path))
    default = default_dyn_dim_value or _fixed(default_dim_value or 1)
    given = {name: list(map(_fixed, sizes)) for name, sizes in (map_input_dims or {}).items()}
    given |= {name: list(axes) for name, axes in (map_dyn_input_dims or {}).items()}
    specs = {name: spec for name, spec in read_model(model, _sizes(given)).inputs.items() if spec.required}

    def range_of(axis: int | str) -> DynamicDimension:
        return _fixed(axis) if isinstance(axis, int) else (dim_params or {}).get(axis, default)

    ranges = {name: given.get(name) or list(map(range_of, spec.shape or ())) for name, spec in specs.items()}
    parsed = program()
    parsed._module, parsed._pinned = None, _sizes(ranges)
    parsed._model = os.path.abspath(model) if isinstance(model, str | os.PathLike) else model
    parsed._parameters = {name: shape_with(specs[name].dtype, axes) for name, axes in ranges.items()}
    return parsed


def parse_onnx_buffer(filename: bytes, *arguments: Any, **keywords: Any) -> program:
    if len(arguments) > _DATA_PATH_PLACE and isinstance(arguments[_DATA_PATH_PLACE], str):
        keywords["external_data_path"], arguments = arguments[_DATA_PATH_PLACE], arguments[:_DATA_PATH_PLACE]
    return parse_onnx(bytes(filename), *arguments, **keywords)


def parse_tf(
    filename: Path,
    is_nhwc: bool = True,
    batch_size: int = 1,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    output_names: Sequence[str] = (),
) -> program:
    """Reads a frozen graph. As in MIGraphX, `is_nhwc` makes the parameters and results of rank 4 NCHW."""
    from graphkiln.compilation.tensorflow_models import as_onnx

    model = tensorflow_model(filename) or TensorFlowModel(FROZEN_GRAPH, os.fsdecode(filename))
    if model.format != FROZEN_GRAPH:
        raise ModelError(f"{model.path} is {model.format}, not a frozen graph; give it to graphkiln.compile")
    return parse_onnx(as_onnx(model, output_names, bool(is_nhwc)), batch_size, map_input_dims=map_input_dims)


def _fixed(size: int) -> DynamicDimension:
    if size < 0:
        raise ModelError(f"a size cannot be {size}; an axis that varies goes in map_dyn_input_dims")
    return DynamicDimension(size, size)


def _sizes(ranges: Mapping[str, Sequence[DynamicDimension]]) -> dict[str, list[int | None]]:
    return {name: [x.min if x.is_fixed() else None for x in axes] for name, axes in ranges.items()}
