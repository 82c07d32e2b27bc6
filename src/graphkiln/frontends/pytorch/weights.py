"""Reads torch's tensors, and makes them the weights of a translated model."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

import torch
import xxhash


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def contents(tensor: torch.Tensor) -> bytes:
    """`numpy()` would mark the tensor as lent for good, and knows no bfloat16."""
    dense = _dense(tensor)
    return bytes(memory_at(dense.const_data_ptr(), dense.nbytes))


def digest(tensor: torch.Tensor) -> str:
    dense = _dense(tensor)
    return xxhash.xxh3_128_hexdigest(memory_at(dense.const_data_ptr(), dense.nbytes))


def with_weights(model: bytes, locations: Mapping[str, str]) -> bytes:
    """Turns the inputs in `locations` into external data."""
    import onnx

    proto = onnx.load_model_from_string(model)
    graph = proto.graph
    for position, input in reversed(list(enumerate(graph.input))):
        if input.name in locations:
            type = input.type.tensor_type
            weight = graph.initializer.add(name=input.name, data_type=type.elem_type)
            weight.dims.extend(axis.dim_value for axis in type.shape.dim)
            weight.data_location = onnx.TensorProto.EXTERNAL
            weight.external_data.add(key="location", value=locations[input.name])
            del graph.input[position]
    return proto.SerializeToString()
