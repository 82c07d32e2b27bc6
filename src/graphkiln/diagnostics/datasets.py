"""ONNX's `test_data_set` folders, of `input_N.pb` and `output_N.pb` files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from graphkiln.diagnostics.outputs import write_files
from graphkiln.errors import InputError
from graphkiln.frontends.onnx.tensors import TensorReader
from graphkiln.signature import Spec

_CONTAINERS: dict[str, Any] = {
    "sequence": (onnx.SequenceProto, numpy_helper.to_list),
    "optional": (onnx.OptionalProto, numpy_helper.to_optional),
    "map": (onnx.MapProto, numpy_helper.to_dict),
}


def read(
    folder: Path, inputs: Mapping[str, Spec], outputs: Mapping[str, Spec]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and the expected outputs."""
    given, expected = _read_side(folder, "input", inputs), _read_side(folder, "output", outputs)
    if not expected:
        raise InputError(f"{folder} has no output_0.pb, so it is not an ONNX test_data_set folder")
    return given, expected


def write(folder: Path, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        folder / f"{side}_{index}.pb": [numpy_helper.from_array(array, name).SerializeToString()]
        for side, arrays in (("input", inputs), ("output", outputs))
        for index, (name, array) in enumerate(arrays.items())
    }
    write_files(files)
    for stale in {*folder.glob("input_*.pb"), *folder.glob("output_*.pb")} - files.keys():
        stale.unlink()


def _read_side(folder: Path, side: str, specs: Mapping[str, Spec]) -> dict[str, Any]:
    """A file is for the value that it names, or else for the one in its position."""
    values = {}
    for index, (name, spec) in enumerate(specs.items()):
        if (path := folder / f"{side}_{index}.pb").exists():
            try:
                own_name, value = _read_file(path, spec)
            except Exception as error:  # `onnx` reports damage by many kinds of exception
                raise InputError(f"cannot read {path} as {spec}: {error}") from None
            values[own_name if own_name in specs else name] = value
    return values


def _read_file(path: Path, spec: Spec) -> tuple[str, Any]:
    if spec.kind == "tensor":
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        return tensor.name, TensorReader(path).dense(tensor)
    message, convert = _CONTAINERS[spec.kind.split()[0]]
    container = message.FromString(path.read_bytes())
    return container.name, convert(container)
