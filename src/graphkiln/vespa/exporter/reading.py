"""Reads the ONNX model that is to be exported, with every size fixed."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator

import onnx

from graphkiln.compilation.onnx_recipe import Shapes
from graphkiln.errors import ModelError
from graphkiln.frontends.onnx import OnnxSource, read_model
from graphkiln.frontends.onnx.loading import load_bytes, load_file
from graphkiln.ir import Module


def pinned_module(model: str | os.PathLike[str] | bytes | onnx.ModelProto, shapes: Shapes | None) -> Module:
    source = _read(model, shapes)
    specs = {name: spec for name, spec in source.inputs.items() if spec.required or spec.kind != "tensor"}
    batch = {spec.shape[0] for spec in specs.values() if spec.shape and isinstance(spec.shape[0], str)}
    pinned = {}
    for name, spec in specs.items():
        if spec.kind != "tensor":
            raise ModelError(f"input {name!r} is {spec}, and Vespa has only tensors")
        pinned[name] = [1 if axis in batch else axis for axis in spec.shape or ()]
        if spec.shape is None or not all(isinstance(axis, int) for axis in pinned[name]):
            raise ModelError(f"input {name!r} is {spec}, and Vespa needs fixed sizes; pin them with `shapes`")
    return (_read(model, pinned) if batch else source).lower()


def _read(model: str | os.PathLike[str] | bytes | onnx.ModelProto, shapes: Shapes | None) -> OnnxSource:
    if isinstance(model, str | os.PathLike):
        return OnnxSource(_unseeded(load_file(model)), model, shapes)
    if isinstance(model, bytes | bytearray | memoryview):
        model = load_bytes(memoryview(model), "the model")
    return read_model(_unseeded(model) if isinstance(model, onnx.ModelProto) else model, shapes)


def _unseeded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Seeded noise would fold into a constant. With no seed it stays random, and is refused if it is used."""
    if next(_seeds(model), None):
        model = copy.deepcopy(model)
        for node, seed in list(_seeds(model)):
            node.attribute.remove(seed)
    return model


def _seeds(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, onnx.AttributeProto]]:
    bodies: list[Iterable[onnx.NodeProto]] = [model.graph.node, *(each.node for each in model.functions)]
    for nodes in bodies:
        for node in nodes:
            for attribute in node.attribute:
                if attribute.name == "seed" and node.domain in ("", "ai.onnx"):
                    yield node, attribute
                elif attribute.HasField("g"):
                    bodies.append(attribute.g.node)
