"""The converter's process. It reads its job from standard input, and writes one file."""

from __future__ import annotations

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tf2onnx import optimizer, tf_loader, tfonnx

from graphkiln.errors import ModelError
from graphkiln.frontends.tensorflow import REFUSED, handlers
from graphkiln.frontends.tensorflow.screening import screen
from graphkiln.support import foreign_formats as formats

_OPSET = 18
_NO_RESULTS = ("Const", "NoOp", "Placeholder", "Assert")
_LONGEST_REASON = 400

Arguments = dict[str, Any]  # for `process_tf_graph`, with a `GraphDef` as its graph


def frozen_graph(path: str, outputs: list[str]) -> Arguments:
    """Its inputs are its placeholders, and by default its outputs are the nodes that nothing reads."""
    graph = tf.compat.v1.GraphDef.FromString(Path(path).read_bytes())
    nodes = {node.name: node for node in graph.node}
    read = {name.partition(":")[0] for node in graph.node for name in node.input}
    read |= {name[1:] for name in read if name.startswith("^")}
    outputs = outputs or [x for x, node in nodes.items() if x not in read and node.op not in _NO_RESULTS]
    if unknown := [name for name in outputs if name.partition(":")[0] not in nodes]:
        raise ModelError(f"it has no node {unknown[0]!r}")
    if not outputs:
        raise ModelError("it has no outputs")
    graph = tf.compat.v1.graph_util.extract_sub_graph(graph, [name.partition(":")[0] for name in outputs])
    if any(node.op in ("VariableV2", "VarHandleOp") for node in graph.node):
        raise ModelError("it is not frozen: it has variables, and not their values")
    screen(graph)
    inputs = [node.name for node in graph.node if node.op == "Placeholder"]
    names = {name if ":" in name else f"{name}:0": name for name in (*inputs, *outputs)}
    input_names, output_names = list(names)[: len(inputs)], list(names)[len(inputs) :]
    with tf.Graph().as_default():
        graph = tf_loader.tf_optimize(input_names, output_names, graph)
    return _arguments(graph, input_names, output_names, names)


def saved_model(path: str, scratch: Path) -> Arguments:
    """Its default signature, or else its first. What TensorFlow loads is a screened copy."""
    model = saved_model_pb2.SavedModel.FromString(Path(path, formats.SAVED_MODEL_FILE).read_bytes())
    for meta_graph in model.meta_graphs:
        screen(meta_graph.graph_def)
    for part in formats.SAVED_MODEL_FOLDERS:
        if os.path.isdir(os.path.join(path, part)):
            shutil.copytree(os.path.join(path, part), scratch / part)
    (scratch / formats.SAVED_MODEL_FILE).write_bytes(model.SerializeToString())
    served = [x for x in model.meta_graphs if "serve" in x.meta_info_def.tags] or model.meta_graphs
    signatures = sorted(name for x in served[:1] for name in x.signature_def if not name.startswith("_"))
    if not signatures:
        raise ModelError("it has no signature; save it with `signatures=`, or with Keras's `export`")
    graph, inputs, outputs, tables, names = tf_loader.from_saved_model(
        str(scratch),
        None,
        None,
        tag=list(served[0].meta_info_def.tags),
        signatures=["serving_default" if "serving_default" in signatures else signatures[0]],
        return_initialized_tables=True,
        return_tensors_to_rename=True,
    )
    return _arguments(graph, inputs, outputs, names) | {"initialized_tables": tables}


def keras_model(path: str) -> Arguments:
    import keras

    model = keras.saving.load_model(path, compile=False, safe_mode=True)
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in model.inputs]
    structure = model.input if isinstance(model, keras.Function) else model.inputs[0]

    def infer(*inputs: Any) -> Any:
        return keras.tree.flatten(model(keras.tree.pack_sequence_as(structure, inputs), training=False))

    function = tf.function(infer, autograph=False).get_concrete_function(*specs)
    screen(function.graph.as_graph_def())
    inputs, outputs = [x.name for x in function.inputs[: len(specs)]], [x.name for x in function.outputs]
    results = model.output if isinstance(model, keras.Function) else model.outputs
    names = _keras_names(structure, [x.name for x in model.inputs])
    names += _keras_names(results, [x._keras_history.operation.name for x in model.outputs])
    graph = tf_loader.from_function(function, inputs, outputs)
    return _arguments(graph, inputs, outputs, dict(zip(inputs + outputs, names, strict=True)))


def _keras_names(structure: Any, layers: list[str]) -> list[str]:
    """The keys of a dict of tensors, or else the names of their layers, numbered where these repeat."""
    if isinstance(structure, dict) and len(structure) == len(layers):
        return sorted(structure)
    return [f"{x}_{layers[:i].count(x)}" if layers.count(x) > 1 else x for i, x in enumerate(layers)]


def lite_model(path: str) -> Arguments:
    """A signature has the names that the model had in TensorFlow."""
    interpreter = tf.lite.Interpreter(path)
    names: dict[str, str] = {}
    if len(interpreter.get_signature_list()) == 1:
        runner = interpreter.get_signature_runner()
        for ports in runner.get_input_details(), runner.get_output_details():
            names |= {tensor["name"]: name for name, tensor in ports.items()}
    return {"tflite_path": path, "tensors_to_rename": _distinct(names)}


def _arguments(graph: Any, inputs: list[str], outputs: list[str], names: dict[str, str]) -> Arguments:
    return {
        "graph": graph,
        "input_names": inputs,
        "output_names": outputs,
        "tensors_to_rename": _distinct(names),
    }


def _distinct(names: dict[str, str]) -> dict[str, str]:
    """An output may have the name of an input, which ONNX does not allow."""
    taken = list(names.values())
    return {old: f"{new}_out" if new in taken[:i] else new for i, (old, new) in enumerate(names.items())}


def to_onnx(arguments: Arguments, channels_first: bool) -> bytes:
    handlers.register()
    with tf.Graph().as_default() as graph:
        if "graph" in arguments:
            tf.import_graph_def(arguments.pop("graph"), name="")
        for side in ("input", "output") if channels_first else ():
            images = [x for x in arguments[f"{side}_names"] if graph.get_tensor_by_name(x).shape.rank == 4]
            arguments[f"{side}s_as_nchw"] = images
        converted = tfonnx.process_tf_graph(graph, opset=_OPSET, **arguments)
    return optimizer.optimize_graph(converted).make_model("converted by tf2onnx").SerializeToString()


def main() -> None:
    format, path, outputs, channels_first, result = json.load(sys.stdin)
    readers = {
        formats.FROZEN_GRAPH: lambda: frozen_graph(path, outputs),
        formats.SAVED_MODEL: lambda: saved_model(path, Path(result).parent),
        formats.KERAS: lambda: keras_model(path),
        formats.LITE: lambda: lite_model(path),
    }
    try:
        Path(result).write_bytes(to_onnx(readers[format](), channels_first))
    except Exception as error:  # three libraries read the file, each with errors of its own
        kind = "" if isinstance(error, ModelError) else f"{type(error).__name__}: "
        reason = kind + " ".join(str(error).split())[:_LONGEST_REASON]
        Path(result).write_text(reason, "utf-8", "replace")
        sys.exit(REFUSED)


if __name__ == "__main__":
    main()
