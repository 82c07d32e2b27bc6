"""What a program was made from. That is enough to compile a variant of it, to save it and to pickle it."""

from __future__ import annotations

import io
import mmap
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, Protocol

from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.options import Options
from graphkiln.runtime.cache import Slot
from graphkiln.runtime.digests import identity
from graphkiln.runtime.entries import Entry
from graphkiln.runtime.native import NativeExecutable
from graphkiln.runtime.program import Executable, Program, Tensors
from graphkiln.runtime.saved import Bundle, Saved, replacing, write_saved
from graphkiln.runtime.system import runnable_cpus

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
    files: list[Any]  # besides the main one
    cacheable: bool

    def lower(self, example: Tensors | None = None) -> Module: ...


class Recipe:
    options: Options

    def read(self) -> Source:
        raise NotImplementedError

    def bundle(self) -> Bundle:
        raise NotImplementedError

    def compile(self, slot: Slot | None = None) -> Program:
        """Or take the code from the cache's slot, if it is there."""
        if slot is None:
            return self.program_from(self.read())
        if (entry := slot.load()) is None:
            with slot.filling():
                if (entry := slot.load()) is None:
                    source = self.read()
                    program = self.program_from(source)
                    if not (source.cacheable and (entry := _entry_of(program))):
                        return program
                    entry = slot.store(entry, source.files)
        return self.program_with(entry)

    def program_from(self, source: Source) -> Program:
        from graphkiln.compiler import build_usual

        usual = build_usual(source.lower, self.options)
        outputs, on_device = usual.outputs if usual else source.outputs, self.options.target == "gpu"
        return Program(source.inputs, outputs, usual, self.variant, self, on_device=on_device)

    def program_with(self, entry: Entry) -> Program:
        code = NativeExecutable(entry.artifact, self.options.threads)
        return Program(entry.declared_inputs, code.outputs, code, self.variant, self)

    def variant(self, example: Tensors) -> Executable:
        from graphkiln.compiler import build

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
        self.options, self._model, self._shapes = options, model, shapes
        self._identity, self._copy = "", None
        self._started, self._is_settled = time.time_ns(), False
        if isinstance(model, str | os.PathLike):
            with suppress(OSError, ValueError):  # the reader explains what is wrong
                self._identity, self._absolute = identity(os.fspath(model)), os.path.abspath(model)
                if os.path.isfile(model) and os.path.getsize(model) <= _KEPT_MODEL_BYTES:
                    with open(model, "rb") as file:
                        self._copy = file.read()

    def read(self) -> OnnxSource:
        from graphkiln.frontends.onnx import read_model

        source = read_model(self._current_model(), self._shapes)
        if self._is_settled and (
            changed := [x for x in source.files if x.stat().st_ctime_ns > self._started]
        ):
            raise changed_file(changed[0])
        return source

    def compile(self, slot: Slot | None = None) -> Program:
        program = super().compile(slot)
        self.settle()
        return program

    def settle(self) -> None:
        """Let go of what the caller may change: the working folder, `shapes` and a model in memory."""
        self._is_settled = True
        self._shapes = self._shapes and {
            name: [x if x is None or isinstance(x, str) else int(x) for x in shape]
            for name, shape in self._shapes.items()
        }
        if self._identity:
            self._model = self._absolute
        elif isinstance(self._model, bytearray | memoryview):
            self._model = bytes(self._model)
        elif not isinstance(self._model, bytes):
            from google.protobuf.message import EncodeError

            with suppress(EncodeError, ValueError):  # over 2 GB
                self._model = self._model.SerializeToString()

    def bundle(self) -> Bundle:
        from graphkiln.frontends.onnx.loading import binary_form

        external = self.read().external_data
        return Bundle(
            "onnx", {"shapes": self._shapes}, {_MODEL_FILE: binary_form(self._current_model()), **external}
        )

    def _current_model(self) -> Any:
        with suppress(OSError):
            if not (self._is_settled and self._identity) or identity(self._model) == self._identity:
                return self._model
        if self._copy is None:
            raise changed_file(self._model)
        return self._copy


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

            logging.getLogger("graphkiln").warning(
                "recompiling %s: %s", self._saved.name, self._saved.obstacle
            )
        return super().program_from(source)

    def variant(self, example: Tensors) -> Executable:
        self._require_permission("these inputs need other code")
        return super().variant(example)

    def read(self) -> Source:
        kind, arguments, files = source = self._saved.source
        if kind == "onnx" and _MODEL_FILE in files:
            from graphkiln.frontends.onnx import Source as OnnxSource
            from graphkiln.frontends.onnx.loading import load_bytes

            data = {name: memoryview(contents) for name, contents in files.items()}
            model = load_bytes(data.pop(_MODEL_FILE), self._saved.name)
            return OnnxSource(model, None, arguments.get("shapes"), data)
        if kind == "vespa":
            from graphkiln.vespa._recipes import read_bundle

            return read_bundle(source)
        raise ModelError(f"{self._saved.name} holds a kind of source, {kind!r}, that needs a newer graphkiln")

    def bundle(self) -> Bundle:
        return self._saved.source

    @property
    def code_cpu(self) -> str:
        return str(self._saved.cpu) if self.has_usable_code else self.options.chosen_cpu

    def _require_permission(self, reason: str | None) -> None:
        if self._recompile is not None and not self._recompile:
            raise GraphkilnError(f"{self._saved.name} must be recompiled, which is turned off: {reason}")


def _entry_of(program: Program) -> Entry | None:
    code = program._usual
    return Entry(code.artifact, program._inputs) if isinstance(code, NativeExecutable) else None


def changed_file(path: object) -> ModelError:
    return ModelError(f"{path} is needed again, but has changed since it was compiled")


def _unpickle(contents: bytes, threads: int | None) -> Program:
    aligned = mmap.mmap(-1, len(contents), access=mmap.ACCESS_COPY)
    aligned.write(contents)
    return SavedRecipe(Saved(memoryview(aligned), "a pickled program"), threads, None).open()
