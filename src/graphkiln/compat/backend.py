"""ONNX's backend interface. The module itself is the backend: `onnx.backend.test.BackendTest(backend)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

import graphkiln
from graphkiln.errors import GraphkilnError, InputError
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, program: Program) -> None:
        self._program = program
        self._results: Any = namedtupledict("Outputs", list(program.outputs))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._results(*self._program.run(_by_name(list(self._program.inputs), inputs)).values())


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Any model may be tried. `prepare` says what is wrong with one that cannot run."""
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """Of `options`, those of `graphkiln.compile` are used. ONNX's test runner passes its tolerances too."""
    if not supports_device(device):
        raise GraphkilnError(f"the backend runs on the device 'CPU', not {device!r}")
    known = {name: options[name] for name in options.keys() & {"shapes", *Options._fields}}
    return _Prepared(graphkiln.compile(model, **known))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    """The node is of the latest opset, unless `opset_version` is given."""
    arrays = {name: np.asarray(x) for name, x in _by_name(list(filter(None, node.input)), inputs).items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    is_classical = node.domain == "ai.onnx.ml"
    latest = onnx.defs.onnx_ml_opset_version() if is_classical else onnx.defs.onnx_opset_version()
    opset = helper.make_opsetid(node.domain, options.get("opset_version", latest))
    model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
    return run_model(model, arrays, device, **options)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) > len(names):
        raise InputError(f"{len(values)} inputs were given, but the model takes {list(names)}")
    return dict(zip(names, values, strict=False))
