"""ONNX's `test_data_set` folders, of `input_N.pb` and `output_N.pb` files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from graphkiln.errors import InputError
from graphkiln.signature import Spec

_READERS: dict[str, Any] = {
    "tensor": (onnx.TensorProto, numpy_helper.to_array),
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
    for side, arrays in (("input", inputs), ("output", outputs)):
        for stale in folder.glob(f"{side}_*.pb"):
            stale.unlink()
        for index, (name, array) in enumerate(arrays.items()):
            onnx.save_tensor(numpy_helper.from_array(array, name), folder / f"{side}_{index}.pb")


def _read_side(folder: Path, side: str, specs: Mapping[str, Spec]) -> dict[str, Any]:
    """A file is for the value that it names, or else for the one in its position."""
    values = {}
    for index, (name, spec) in enumerate(specs.items()):
        if (path := folder / f"{side}_{index}.pb").exists():
            message, convert = _READERS[spec.kind.split()[0]]
            try:
                stored = message.FromString(path.read_bytes())
                values[stored.name if stored.name in specs else name] = convert(stored)
            except (DecodeError, ValueError, TypeError, KeyError) as error:
                raise InputError(f"cannot read {path} as {spec}: {error}") from None
    return values
