"""What is in a model's file, and whether it compiles."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ValueInfoProto

from graphkiln.compilation.saved_recipe import SavedRecipe
from graphkiln.errors import ModelError, NeedsExample
from graphkiln.frontends.onnx import OnnxSource
from graphkiln.frontends.onnx.declarations import read_type
from graphkiln.frontends.onnx.loading import load_file
from graphkiln.quantizer.protos import all_graphs
from graphkiln.runtime.saved import open_saved
from graphkiln.signature import Spec
from graphkiln.targets import cpu


def describe_onnx(path: str, shapes: Mapping[str, Sequence[int]] | None) -> dict[str, Any]:
    model = load_file(path)
    graph, size = model.graph, os.path.getsize(path)
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: _declared(value) for value in graph.input if value.name not in constants}
    outputs = {value.name: _declared(value) for value in graph.output}
    verdict: dict[str, Any]
    try:
        source = OnnxSource(model, path, shapes)
        size += sum(map(os.path.getsize, source.files.values()))
        module = source.lower()
        inputs, outputs = dict(module.inputs), dict(module.outputs)
        verdict = {"interpreted": [*cpu.PIPELINE.splitter.interpreted_operators(cpu.prepare(module.graph))]}
    except NeedsExample as error:
        verdict = {"deferred": f"compiled at the first run, since {error}"}
    except ModelError as error:
        verdict = {"unsupported": str(error)}
    operators = Counter(
        f"{node.domain}.{node.op_type}".lstrip(".") for x in all_graphs(graph) for node in x.node
    )
    return {
        "bytes": size,
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": {opset.domain or "ai.onnx": opset.version for opset in model.opset_import},
        **_ports(inputs, outputs),
        "operators": dict(operators.most_common()),
        **verdict,
    }


def _declared(value: ValueInfoProto) -> Spec | None:
    declared = read_type(value.type, value.name)
    return declared.spec(value.name) if declared else None


def describe_saved(path: str) -> dict[str, Any]:
    """It runs none of the file's code."""
    saved = open_saved(path)
    source = SavedRecipe(saved, None, True).read()
    return {
        "bytes": os.path.getsize(path),
        "source": saved.source.kind,
        **_ports({name: x for name, x in source.inputs.items() if x.required}, source.outputs),
        "code": f"to be recompiled: {saved.obstacle}" if saved.obstacle else f"for {saved.cpu}, ready to run",
    }


def _ports(inputs: dict[str, Any], outputs: dict[str, Any]) -> dict[str, dict[str, str]]:
    sides = {"inputs": inputs, "outputs": outputs}
    return {
        side: {name: str(x or "undeclared") for name, x in specs.items()} for side, specs in sides.items()
    }
