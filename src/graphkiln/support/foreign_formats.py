"""Knows other frameworks' model files, so that an error can name the format and the way to ONNX."""

from __future__ import annotations

import os
from typing import NamedTuple


class _Format(NamedTuple):
    name: str
    way_in: str
    extensions: tuple[str, ...] = ()
    signature: tuple[int, bytes] | None = None  # an offset, and what every such file has there

    def refusal(self, path: object) -> str:
        return f"{path} looks like {self.name}, and graphkiln reads ONNX; {self.way_in}"


_TF2ONNX = "export it with `python -m tf2onnx.convert {} --output model.onnx`"
_OPTIMUM = "`optimum-cli export onnx --model NAME_OR_FOLDER out`"
_KERAS = 'load it in Keras, and export it with `model.export("model.onnx", format="onnx")`'

_SAVED_MODEL = _Format("a TensorFlow SavedModel", _TF2ONNX.format("--saved-model FOLDER"))
_FORMATS = (
    _Format(
        "a PyTorch file",
        'load it in PyTorch, and export it with `torch.onnx.export(model, example_inputs, "model.onnx")`',
        (".pt", ".pth", ".pt2"),
    ),
    _Format(
        "a safetensors file, which has weights but no graph",
        f"export the model that they belong to, with `torch.onnx.export` or {_OPTIMUM}",
        (".safetensors",),
        (8, b'{"'),
    ),
    _Format(
        "a TensorFlow graph", _TF2ONNX.format("--graphdef FILE --inputs NAME:0 --outputs NAME:0"), (".pb",)
    ),
    _Format("a Keras model", _KERAS, (".keras",)),
    _Format("a Keras model in HDF5", _KERAS, (".h5", ".hdf5"), (0, b"\x89HDF")),
    _Format("a TensorFlow Lite model", _TF2ONNX.format("--tflite FILE"), (".tflite",), (4, b"TFL3")),
    _Format(
        "a GGUF model", f"export the model that it was made from, with {_OPTIMUM}", (".gguf",), (0, b"GGUF")
    ),
    _Format("ONNX Runtime's own format", "give the .onnx file that it came from", (".ort",), (4, b"ORTM")),
)
_SAVED_MODEL_FILE = "saved_model.pb"
_ONNX_START = b"\x08"  # the tag of `ir_version`


def foreign_file(name: str, contents: memoryview) -> str | None:
    """Why a file that is no ONNX model cannot be read, if that is because it has another known format."""
    start, extension = bytes(contents[:16]), os.path.splitext(name)[1].lower()
    if os.path.basename(name) == _SAVED_MODEL_FILE:
        return _SAVED_MODEL.refusal(name)
    if extension == ".pb" and start.startswith(_ONNX_START):  # ONNX models go by that extension too
        return None
    signed = [x for x in _FORMATS if x.signature and start.startswith(x.signature[1], x.signature[0])]
    found = signed or [x for x in _FORMATS if extension in x.extensions]
    return found[0].refusal(name) if found else None


def foreign_folder(path: str | os.PathLike[str]) -> str | None:
    """As `foreign_file`, for a model that is a folder."""
    return _SAVED_MODEL.refusal(path) if os.path.isfile(os.path.join(path, _SAVED_MODEL_FILE)) else None
