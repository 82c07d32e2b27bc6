"""Translates a traced program to an ONNX model whose weights are inputs."""

from __future__ import annotations

import copy
from importlib.metadata import version
from typing import Any

import torch

from graphkiln.errors import ModelError
from graphkiln.frontends.pytorch.tracing import Traced, exporting, input_values, is_open
from graphkiln.frontends.pytorch.weights import digest
from graphkiln.support.extras import require

_OWN_OPERATORS = ("aten", "prims", "higher_order")


def require_exporter() -> None:
    require("onnxscript", "compiling a torch model", "graphkiln[torch]")


def description(module: torch.fx.GraphModule, constants: dict[str, Any]) -> list[Any] | None:
    """All that decides a graph's translation. None if it calls a user's operator, whose code may change."""
    lines: list[Any] = [torch.__version__, str(torch.get_default_dtype())]
    try:
        lines.append(version("onnxscript"))
    except ImportError:
        require_exporter()
    for graph in (x for x in module.modules() if isinstance(x, torch.fx.GraphModule)):
        lines.append(graph.code)
        for node in graph.graph.nodes:
            if getattr(node.target, "namespace", "aten") not in _OWN_OPERATORS:
                return None
            if node.op == "placeholder":
                lines.append(_form(node.meta.get("val")))
    if not all(isinstance(x, torch.Tensor) for x in constants.values()):
        return None
    return [*lines, *((name, _form(x), digest(x)) for name, x in constants.items())]


def _form(value: Any) -> str:
    return f"{value.dtype} {value.shape} {value.stride()}" if isinstance(value, torch.Tensor) else repr(value)


def translate(traced: Traced) -> bytes:
    require_exporter()
    from onnx_ir.passes import common as passes

    from graphkiln.frontends.pytorch.attention import TRANSLATIONS
    from graphkiln.frontends.pytorch.conditions import add_checks

    # The exporter would trace Python's check of these, in which `min(512, n)` assumes that n is below 512.
    (unchecked := copy.copy(traced.program))._guards_code = []
    with exporting("torch cannot export it to ONNX"):
        # Its optimiser would fold the weights in, and graphkiln's own passes do the same work.
        exported = torch.onnx.export(
            unchecked, optimize=False, verbose=False, custom_translation_table=TRANSLATIONS
        )
    _require_faithful(exported.exported_program)
    _name_interface(exported.model.graph, traced)
    passes.NameFixPass()(exported.model)
    passes.ClearMetadataAndDocStringPass()(exported.model)  # stack traces, with the user's paths
    model = exported.model_proto
    del model.graph.value_info[:]
    add_checks(model.graph, traced, exported.exported_program)
    return model.SerializeToString()


def weight_input(name: str) -> str:
    return f"weight:{name}"


def _require_faithful(program: torch.export.ExportedProgram) -> None:
    """The exporter drops writes to tensors, and reads every tensor's memory as if it were contiguous."""
    for result in program.graph_signature.output_specs:
        if result.kind.name.endswith("MUTATION"):
            raise ModelError(f"the model writes to {result.target!r}; return the new value as an output")
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        source = node.args[0].meta["val"]
        if not source.is_contiguous() or source.storage_offset() != 0:
            raise ModelError("the model calls as_strided on a view, and ONNX has no strides")


def _name_interface(graph: Any, traced: Traced) -> None:
    import onnx_ir as ir

    inputs = zip(graph.inputs, traced.inputs.items(), input_values(traced.program), strict=True)
    for input, (name, axes), value in inputs:
        input.name = name
        if isinstance(value, torch.Tensor):
            sizes = [axes.get(i, str(x)) if is_open(x) else int(x) for i, x in enumerate(value.shape)]
            input.shape = ir.Shape(sizes + [2] * value.is_complex())
    for name in sorted(graph.initializers.keys() & traced.program.state_dict.keys()):
        weight = graph.initializers.pop(name)
        weight.const_value, weight.name = None, weight_input(name)
        graph.inputs.append(weight)
    for position, (result, name) in enumerate(zip(list(graph.outputs), traced.outputs, strict=True)):
        graph.append(identity := ir.node("Identity", [result]))
        graph.outputs[position] = output = identity.outputs[0]
        output.name, output.type = f"{name}_out" if name in traced.inputs else name, result.type
