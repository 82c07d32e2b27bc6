"""Knows other frameworks' model files, to convert them, or so that an error can name the way in."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple


class _Format(NamedTuple):
    name: str
    way_in: str
    extensions: tuple[str, ...] = ()
    signature: tuple[int, bytes] | None = None  # an offset, and what every such file has there

    def refusal(self, path: object) -> str:
        return f"{path} looks like {self.name}, and graphkiln reads ONNX; {self.way_in}"


class TensorFlowModel(NamedTuple):
    format: str
    path: str

    def files(self) -> list[str]:
        if self.format != SAVED_MODEL:
            return [self.path]
        trees = (os.walk(os.path.join(self.path, x), followlinks=True) for x in SAVED_MODEL_FOLDERS)
        data = (os.path.join(folder, name) for tree in trees for folder, _, names in tree for name in names)
        return [os.path.join(self.path, SAVED_MODEL_FILE), *sorted(data)]


FROZEN_GRAPH, SAVED_MODEL = "a TensorFlow graph", "a TensorFlow SavedModel"
KERAS, LITE = "a Keras model", "a TensorFlow Lite model"
SAVED_MODEL_FILE, SAVED_MODEL_FOLDERS = "saved_model.pb", ("variables", "assets")

# By extension: the format, an offset, and what is there. No ONNX model starts in these ways.
_CONVERTIBLE = {".pb": (FROZEN_GRAPH, 0, b"\n"), ".keras": (KERAS, 0, b"PK"), ".tflite": (LITE, 4, b"TFL3")}
_BY_PATH = "with graphkiln[tensorflow], `compile` and the commands convert an intact one, given {}"
_OPTIMUM = "`optimum-cli export onnx --model NAME_OR_FOLDER out`"

_SAVED_MODEL = _Format(SAVED_MODEL, _BY_PATH.format("its folder"))
_FORMATS = (
    _Format(
        "a PyTorch file",
        "load it in PyTorch, and give the model to `graphkiln.compile(module, example_inputs=...)` "
        "or to `torch.onnx.export`",
        (".pt", ".pth", ".pt2"),
    ),
    _Format(
        "a safetensors file, which has weights but no graph",
        "load the model that they belong to, and give it to `graphkiln.compile(module, example_inputs=...)`, "
        f"or export it with {_OPTIMUM}",
        (".safetensors",),
        (8, b'{"'),
    ),
    _Format(FROZEN_GRAPH, _BY_PATH.format("a .pb path"), (".pb",)),
    _Format(KERAS, _BY_PATH.format("a .keras path"), (".keras",)),
    _Format(
        "a Keras model in HDF5",
        "load it in Keras, and save it as a .keras file, which graphkiln[tensorflow] converts",
        (".h5", ".hdf5"),
        (0, b"\x89HDF"),
    ),
    _Format(LITE, _BY_PATH.format("a .tflite path"), (".tflite",), (4, b"TFL3")),
    _Format(
        "a GGUF model", f"export the model that it was made from, with {_OPTIMUM}", (".gguf",), (0, b"GGUF")
    ),
    _Format("ONNX Runtime's own format", "give the .onnx file that it came from", (".ort",), (4, b"ORTM")),
    _Format("a saved program", "open it with `graphkiln.load`", signature=(0, b"\x89KILN")),
)
_ONNX_START = b"\x08"  # the tag of `ir_version`


def tensorflow_model(model: object) -> TensorFlowModel | None:
    """What `model` is, if it is the path of one of the formats that are converted."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = os.fsdecode(model)
    folder = os.path.dirname(path) or "." if os.path.basename(path) == SAVED_MODEL_FILE else path
    if path and os.path.isfile(os.path.join(folder, SAVED_MODEL_FILE)):
        return TensorFlowModel(SAVED_MODEL, folder)
    if (known := _CONVERTIBLE.get(os.path.splitext(path)[1].lower())) and os.path.isfile(path):
        format, offset, signature = known
        with suppress(OSError), open(path, "rb") as file:
            if file.read(offset + len(signature))[offset:] == signature:
                return TensorFlowModel(format, path)
    return None


def foreign_file(name: str, contents: memoryview) -> str | None:
    """Why a file that is no ONNX model cannot be read, if that is because it has another known format."""
    start, extension = bytes(contents[:16]), os.path.splitext(name)[1].lower()
    if os.path.basename(name) == SAVED_MODEL_FILE:
        return _SAVED_MODEL.refusal(name)
    if extension == ".pb" and start.startswith(_ONNX_START):  # ONNX models go by that extension too
        return None
    signed = [x for x in _FORMATS if x.signature and start.startswith(x.signature[1], x.signature[0])]
    found = signed or [x for x in _FORMATS if extension in x.extensions]
    return found[0].refusal(name) if found else None


def foreign_folder(path: str | os.PathLike[str]) -> str | None:
    """As `foreign_file`, for a model that is a folder."""
    return _SAVED_MODEL.refusal(path) if os.path.isfile(os.path.join(path, SAVED_MODEL_FILE)) else None
