"""Compiles a torch module or an `ExportedProgram`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import xxhash

from graphkiln.compilation.converting import Files, compile_converted, converted
from graphkiln.compilation.onnx_recipe import MODEL_FILE, Shapes
from graphkiln.errors import ModelError
from graphkiln.frontends.pytorch.tracing import already_traced, trace_module
from graphkiln.frontends.pytorch.translating import description, translate, weight_input
from graphkiln.frontends.pytorch.weights import contents, with_weights
from graphkiln.runtime.digests import digest_of
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program


def compile_torch(model: Any, example_inputs: Any, shapes: Shapes | None, options: Options) -> Program:
    """The module is traced at every start, since nothing less would show that its Python has changed."""
    if isinstance(model, torch.export.ExportedProgram):
        traced = already_traced(model, example_inputs)
    else:
        traced = trace_module(model, example_inputs, shapes)
    program = traced.program
    for name, tensor in (program.state_dict | program.constants).items():
        if isinstance(tensor, torch.Tensor) and (tensor.is_meta or tensor.layout != torch.strided):
            raise ModelError(f"the weight {name!r} is {'on the meta device' if tensor.is_meta else 'sparse'}")
    graph = description(program.graph_module, program.constants)
    interface = str(program.graph_signature), str(program.range_constraints), program._guards_code
    key = graph and [graph, interface, traced.inputs, traced.outputs]
    translation = bytes(converted("pytorch", key, lambda: translate(traced)))
    digests, copies = {}, {}  # the module may change, and tied weights are kept once
    for name, tensor in program.state_dict.items():
        digests[weight_input(name)] = digest = xxhash.xxh3_128_hexdigest(copy := contents(tensor))
        copies[digest] = copy
    return compile_with_weights(translation, digests, lambda: copies, shapes, options)


def compile_with_weights(
    translation: bytes,
    digests: Mapping[str, str],
    read_weights: Callable[[], Files],
    shapes: Shapes | None,
    options: Options,
) -> Program:
    """`digests` names the inputs that become weights. `read_weights` gives their contents, by digest."""

    def files() -> Files:
        return {MODEL_FILE: with_weights(translation, digests), **read_weights()}

    return compile_converted((digest_of(translation), digests), files, shapes, options)
