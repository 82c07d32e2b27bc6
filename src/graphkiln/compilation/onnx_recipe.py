"""How an ONNX model is read, read again for a variant, and bundled into a saved program."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphkiln.compilation.recipe import Fingerprint, Recipe
from graphkiln.compilation.sources import unchanging
from graphkiln.errors import ModelError
from graphkiln.runtime.options import Options
from graphkiln.support.files import map_file

if TYPE_CHECKING:
    from graphkiln.frontends.onnx import OnnxSource
    from graphkiln.runtime.saved import Bundle

Shapes = Mapping[str, Sequence[int | str | None]]

_KEPT_MODEL_BYTES = 1 << 20  # a copy of this size is small beside the process
MODEL_FILE = ""  # its name in a bundle, which no file of external data can have


class OnnxRecipe(Recipe):
    """Reads the model again when it is needed, so that its weights are not held twice until then."""

    def __init__(self, model: Any, shapes: Shapes | None, options: Options) -> None:
        self.options, self._shapes = options, shapes
        self._model = _ModelFile(os.fsdecode(model)) if isinstance(model, str | os.PathLike) else model
        self._data: dict[str, Fingerprint] = {}  # of the files of external data, by location

    def read(self) -> OnnxSource:
        from graphkiln.frontends.onnx import read_model

        if not isinstance(self._model, _ModelFile):
            return read_model(self._model, self._shapes)
        source = self._model.read(self._shapes)
        self._watch(source.files)
        return source

    def _watch(self, data_files: Mapping[str, str]) -> None:
        for location, path in data_files.items():
            if location in self._data:
                self._data[location].require_unchanged(path)
            else:
                self._data[location] = Fingerprint(path)

    def detach(self, data_files: Mapping[str, str], contents: object = None) -> None:
        """Once it is compiled, lets go of what the caller may change: `shapes`, and a model in memory.

        The cache supplies `data_files`, since a model whose code came from there has not been read.
        `contents` is the `unchanging` form of a model in memory, if the caller has it already.
        """
        self._watch({location: path for location, path in data_files.items() if location not in self._data})
        self._shapes = plain_shapes(self._shapes)
        self._model = contents if isinstance(contents, bytes) else unchanging(self._model)

    def bundle(self) -> Bundle:
        from graphkiln.runtime.saved import Bundle

        if not isinstance(self._model, bytes | _ModelFile):
            raise ModelError("a model over 2 GB must be compiled from a file with external data to be saved")
        model = self._model.binary_form() if isinstance(self._model, _ModelFile) else self._model
        return Bundle("onnx", {"shapes": self._shapes}, {MODEL_FILE: model, **self.read().external_data})


class _ModelFile:
    """A model's file as it was at first. A small one is kept, so that it may be replaced or deleted."""

    def __init__(self, path: str) -> None:
        contents = map_file(path)
        folder, name = os.path.split(path)
        self._path = os.path.join(os.path.realpath(folder), name)  # the working folder may change
        self._name = path
        is_kept = len(contents) <= _KEPT_MODEL_BYTES or not os.path.isfile(path)
        self._first = memoryview(bytes(contents)) if is_kept else Fingerprint(path)

    def read(self, shapes: Shapes | None) -> OnnxSource:
        from graphkiln.frontends.onnx import parse_model
        from graphkiln.frontends.onnx.loading import form_of

        return parse_model(self._contents(), self._name, self._path, shapes, form=form_of(self._name))

    def binary_form(self) -> bytes | memoryview:
        from graphkiln.frontends.onnx.loading import BINARY, form_of, load_bytes

        contents, form = self._contents(), form_of(self._name)
        return contents if form == BINARY else load_bytes(contents, self._name, form).SerializeToString()

    def _contents(self) -> memoryview:
        if isinstance(self._first, memoryview):
            return self._first
        self._first.require_unchanged(self._path)
        return map_file(self._path)


def read_bundle(bundle: Bundle) -> OnnxSource:
    from graphkiln.frontends.onnx import parse_model

    data = {name: memoryview(contents) for name, contents in bundle.files.items()}
    model = data.pop(MODEL_FILE, memoryview(b""))
    return parse_model(model, "its model", None, bundle.arguments.get("shapes"), data=data)


def plain_shapes(shapes: Shapes | None) -> Shapes | None:
    return shapes and {name: _plain(shape) for name, shape in shapes.items()}


def _plain(shape: Sequence[Any]) -> list[int | str | None]:
    """With Python's integers in place of NumPy's, which JSON cannot hold."""
    return [axis if axis is None or isinstance(axis, str) else int(axis) for axis in shape]
