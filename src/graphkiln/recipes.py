"""What a program was made from. That is enough to compile a variant of it, to save it and to pickle it."""

from __future__ import annotations

import errno
import io
import mmap
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, Protocol

from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.runtime.cache import Slot
from graphkiln.runtime.digests import identity
from graphkiln.runtime.entries import Entry
from graphkiln.runtime.native import NativeExecutable
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Executable, Program, Tensors
from graphkiln.runtime.saved import Bundle, Saved, replacing, write_saved
from graphkiln.runtime.system import runnable_cpus
from graphkiln.support.files import map_file

if TYPE_CHECKING:
    from graphkiln.frontends.onnx import Source as OnnxSource
    from graphkiln.ir import Module
    from graphkiln.signature import Spec

Shapes = Mapping[str, Sequence[int | str | None]]

_KEPT_MODEL_BYTES = 1 << 20
_MODEL_FILE = ""  # its name in a bundle, which no file of external data can have


class Source(Protocol):
    """What a frontend has read."""

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    files: dict[str, str]  # the paths of external data, by location
    cacheable: bool

    def lower(self, example: Tensors | None = None) -> Module: ...


@contextmanager
def refusing_without_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise ModelError(f"there is not enough memory to compile it ({error!r})") from None


class Recipe:
    """A subclass says how to read the source, and how to store it."""

    options: Options

    def read(self) -> Source:
        raise NotImplementedError

    def bundle(self) -> Bundle:
        raise NotImplementedError

    @refusing_without_memory()
    def compile(self, slot: Slot | None = None) -> Program:
        """Or take the code from the cache's slot, if it is there."""
        if slot is None:
            return self.program_from(self.read())
        if entry := slot.load():
            return self.program_with(entry)
        with slot.filling():
            if entry := slot.load():  # another process has made it meanwhile
                return self.program_with(entry)
            source = self.read()
            program = self.program_from(source)
            if source.cacheable and (entry := _entry_of(program)):
                return self.program_with(slot.store(entry, source.files))
            return program

    def program_from(self, source: Source) -> Program:
        from graphkiln.compilation.compiler import build_usual

        usual = build_usual(source.lower, self.options)
        outputs, on_device = usual.outputs if usual else source.outputs, self.options.target == "gpu"
        return Program(source.inputs, outputs, usual, self.variant, self, on_device=on_device)

    def program_with(self, entry: Entry) -> Program:
        code = NativeExecutable(entry.artifact, self.options.threads)
        return Program(entry.declared_inputs, code.outputs, code, self.variant, self)

    @refusing_without_memory()
    def variant(self, example: Tensors) -> Executable:
        from graphkiln.compilation.compiler import build

        return build(self.read().lower(example), self.options)

    def save(self, program: Program, path: str | os.PathLike[str]) -> None:
        with replacing(path) as file:
            self.write(file, _entry_of(program))

    def pickled(self, program: Program) -> tuple[Any, ...]:
        file = io.BytesIO()
        self.write(file, _entry_of(program))
        return _unpickle, (file.getvalue(), self.options.threads)

    def write(self, file: IO[bytes], entry: Entry | None) -> None:
        options = self.options._asdict() | {"winograd": bool(self.options.winograd)}
        del options["threads"]  # they belong to the machine that loads it
        write_saved(file, self.bundle(), options, entry, self.code_cpu)

    @property
    def code_cpu(self) -> str:
        return self.options.chosen_cpu


class OnnxRecipe(Recipe):
    """Reads the model again when it is needed, so that its weights are not held twice until then."""

    def __init__(self, model: Any, shapes: Shapes | None, options: Options) -> None:
        self.options, self._shapes = options, shapes
        self._model = _ModelFile(os.fsdecode(model)) if isinstance(model, str | os.PathLike) else model
        self._started, self._is_compiled = time.time_ns(), False

    def read(self) -> OnnxSource:
        from graphkiln.frontends.onnx import read_model

        if not isinstance(self._model, _ModelFile):
            return read_model(self._model, self._shapes)
        source = self._model.read(self._shapes)
        for path in source.files.values() if self._is_compiled else ():
            if os.stat(path).st_ctime_ns > self._started:
                raise _changed(path)
        return source

    def compile(self, slot: Slot | None = None) -> Program:
        """Then it lets go of what the caller may change: `shapes`, and a model in memory."""
        program = super().compile(slot)
        self._is_compiled = True
        self._shapes = self._shapes and {name: _plain(shape) for name, shape in self._shapes.items()}
        if isinstance(self._model, bytearray | memoryview):
            self._model = bytes(self._model)
        elif not isinstance(self._model, bytes | _ModelFile):
            from google.protobuf.message import EncodeError

            with suppress(EncodeError, ValueError):  # over 2 GB
                self._model = self._model.SerializeToString()
        return program

    def bundle(self) -> Bundle:
        if not isinstance(self._model, bytes | _ModelFile):
            raise ModelError("a model over 2 GB must be compiled from a file with external data to be saved")
        model = self._model.binary_form() if isinstance(self._model, _ModelFile) else self._model
        return Bundle("onnx", {"shapes": self._shapes}, {_MODEL_FILE: model, **self.read().external_data})


class _ModelFile:
    """A model's file as it was at first. A small one is kept, so that it may be replaced or deleted."""

    def __init__(self, path: str) -> None:
        contents = map_file(path)
        folder, name = os.path.split(path)
        self._path = os.path.join(os.path.realpath(folder), name)  # the working folder may change
        self._name, self._identity = path, identity(path)
        is_kept = len(contents) <= _KEPT_MODEL_BYTES or not os.path.isfile(path)
        self._copy = memoryview(bytes(contents)) if is_kept else None

    def read(self, shapes: Shapes | None) -> OnnxSource:
        from graphkiln.frontends.onnx import Source as OnnxSource
        from graphkiln.frontends.onnx.loading import form_of, load_bytes

        return OnnxSource(load_bytes(self._contents(), self._name, form_of(self._name)), self._path, shapes)

    def binary_form(self) -> bytes | memoryview:
        from graphkiln.frontends.onnx.loading import BINARY, form_of, load_bytes

        contents, form = self._contents(), form_of(self._name)
        return contents if form == BINARY else load_bytes(contents, self._name, form).SerializeToString()

    def _contents(self) -> memoryview:
        if self._copy is not None:
            return self._copy
        require_unchanged(self._path, self._identity)
        return map_file(self._path)


class SavedRecipe(Recipe):
    """`recompile` is as for `graphkiln.load`."""

    def __init__(self, saved: Saved, threads: int | None, recompile: bool | None) -> None:
        self._saved, self._recompile = saved, recompile
        known = {name: value for name, value in saved.options.items() if name in Options._fields}
        if known.get("cpu") not in runnable_cpus():
            known["cpu"] = None
        self.options = Options(**known)._replace(threads=threads).checked()
        self.has_usable_code = not recompile and saved.obstacle is None

    def open(self, slot: Slot | None = None) -> Program:
        if self.has_usable_code:
            return self.program_with(self._saved.entry())
        self._require_permission(self._saved.obstacle)
        return self.compile(slot)

    def program_from(self, source: Source) -> Program:
        if not self._recompile:
            import logging  # slow to import

            saved = self._saved
            logging.getLogger("graphkiln").warning("recompiling %s: %s", saved.name, saved.obstacle)
        return super().program_from(source)

    def variant(self, example: Tensors) -> Executable:
        self._require_permission("these inputs need other code")
        return super().variant(example)

    def read(self) -> Source:
        try:
            return _read_bundle(self._saved.source)
        except GraphkilnError as error:
            raise ModelError(f"{self._saved.name}: {error}") from None

    def bundle(self) -> Bundle:
        return self._saved.source

    @property
    def code_cpu(self) -> str:
        return str(self._saved.cpu) if self.has_usable_code else self.options.chosen_cpu

    def _require_permission(self, reason: str | None) -> None:
        if self._recompile is not None and not self._recompile:
            raise GraphkilnError(f"{self._saved.name} must be recompiled, which is turned off: {reason}")


def _read_bundle(bundle: Bundle) -> Source:
    if bundle.kind == "onnx":
        from graphkiln.frontends.onnx import Source as OnnxSource
        from graphkiln.frontends.onnx.loading import load_bytes

        data = {name: memoryview(contents) for name, contents in bundle.files.items()}
        model = load_bytes(data.pop(_MODEL_FILE, memoryview(b"")), "its model")
        return OnnxSource(model, None, bundle.arguments.get("shapes"), data)
    if bundle.kind == "vespa":
        from graphkiln.vespa._recipes import read_bundle

        return read_bundle(bundle)
    raise ModelError(f"its kind of source, {bundle.kind!r}, needs a newer graphkiln")


def _plain(shape: Sequence[Any]) -> list[int | str | None]:
    """With Python's integers in place of NumPy's, which JSON cannot hold."""
    return [axis if axis is None or isinstance(axis, str) else int(axis) for axis in shape]


def _entry_of(program: Program) -> Entry | None:
    code = program._usual
    return Entry(code.artifact, program._inputs) if isinstance(code, NativeExecutable) else None


def require_unchanged(path: str | os.PathLike[str], known_identity: str) -> None:
    if not (os.path.exists(path) and identity(path) == known_identity):
        raise _changed(path)


def _changed(path: object) -> ModelError:
    return ModelError(f"{path} is needed again, but has changed since it was compiled")


def _unpickle(contents: bytes, threads: int | None) -> Program:
    aligned = mmap.mmap(-1, len(contents), access=mmap.ACCESS_COPY)
    aligned.write(contents)
    return SavedRecipe(Saved(memoryview(aligned), "a pickled program"), threads, None).open()
