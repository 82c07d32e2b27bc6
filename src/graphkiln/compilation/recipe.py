"""A recipe is what a program was made from: enough to compile a variant of it, to save it and to pickle it.

To add a frontend, subclass `Recipe`, and register the function that reads its bundles in `BUNDLE_READERS`.
"""

from __future__ import annotations

import errno
import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from graphkiln.compilation.building import Builder
from graphkiln.errors import ModelError
from graphkiln.runtime import system
from graphkiln.runtime.artifact import Artifact
from graphkiln.runtime.cache import cache_folder
from graphkiln.runtime.digests import file_digest, identity
from graphkiln.runtime.entries import Entry
from graphkiln.runtime.native import NativeExecutable
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Executable, Program, Tensors

if TYPE_CHECKING:
    from graphkiln.compilation.saving import Contents
    from graphkiln.compilation.variants import Lowerable
    from graphkiln.runtime.saved import Bundle

# By a bundle's kind, the module whose `read_bundle` turns it into a `Lowerable`. They are given by name, so
# that a frontend is imported only when a saved program has to be compiled again.
BUNDLE_READERS = {"onnx": "graphkiln.compilation.onnx_recipe", "vespa": "graphkiln.vespa._recipes"}
_BYTES_WORTH_A_COLLECTION = 32 << 20


@contextmanager
def refusing_without_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise ModelError(f"there is not enough memory to compile it ({error!r})") from None


class Recipe:
    """Its imports wait until they are needed, since a start from the cache needs none of them."""

    options: Options

    def read(self) -> Lowerable:
        raise NotImplementedError

    def bundle(self) -> Bundle:
        """The source with all its files, as a `.kiln` file or a pickle holds it."""
        raise NotImplementedError

    @cached_property
    def builder(self) -> Builder:
        return Builder(self.options)

    @refusing_without_memory()
    def compile(self) -> Program:
        usual = self.builder.build_usual(source := self.read())
        outputs, on_device = usual.outputs if usual else source.outputs, self.options.target == "gpu"
        program = Program(source.inputs, outputs, usual, self.variant, self, on_device=on_device)
        del source
        _free_source_of(usual)
        return program

    def program_with(self, entry: Entry) -> Program:
        """From code that was compiled earlier."""
        usual = entry.usual and self.builder.executable(entry.usual)
        return Program(entry.inputs, entry.outputs, usual, self.variant, self)

    def stored_variants(self) -> Iterator[Executable]:
        return self.builder.stored_variants()

    @refusing_without_memory()
    def variant(self, example: Tensors) -> Executable:
        source = self.read()
        code = self.builder.build_cached(source.lower(example), is_listed=source.cacheable)
        del source
        _free_source_of(code)
        return code

    def save(self, program: Program, path: str | os.PathLike[str]) -> None:
        self._contents(self.code_of(program)).save(path)

    def save_for_another_cpu(self, path: str | os.PathLike[str]) -> None:
        """This machine cannot run the code, so there is no program to save."""
        from graphkiln.compilation.variants import as_asked
        from graphkiln.targets import cpu

        source = self.read()
        module = cpu.prepare_native(as_asked(source.lower(), self.options))
        artifact = cpu.build_artifact(module, self.options)
        self._contents(Entry(artifact, source.inputs, artifact.outputs)).save(path)

    def pickled(self, program: Program) -> tuple[Any, ...]:
        from graphkiln.compilation.pickling import pickled

        return pickled(self._contents(self.code_of(program)))

    def code_of(self, program: Program) -> Entry | None:
        return entry_of(program)

    def _contents(self, code: Entry | None) -> Contents:
        from graphkiln.compilation.saving import Contents

        return Contents(self.bundle(), self.options, code, self.code_cpu)

    @property
    def code_cpu(self) -> str:
        return self.options.chosen_cpu


def _free_source_of(code: Executable | None) -> None:
    """A graph is full of cycles, so its weights would stay beside the packed ones until a collection."""
    if isinstance(code, NativeExecutable):
        artifacts = filter(None, [code.artifact, code.artifact.lender])
        if sum(artifact.weights.size for artifact in artifacts) > _BYTES_WORTH_A_COLLECTION:
            gc.collect()
            system.return_free_memory()


def source_of(program: Program) -> Lowerable:
    """Reads again what `graphkiln.compile` or `load` made it from."""
    assert isinstance(program._keeper, Recipe)
    return program._keeper.read()


def entry_of(program: Program, unused_variants: Iterable[Artifact] = ()) -> Entry | None:
    """Its code in the form that is stored. Only code that is wholly native has one."""
    code = program._usual
    if code and not isinstance(code, NativeExecutable):
        return None
    usual = code.artifact if isinstance(code, NativeExecutable) else None
    used = [variant.artifact for variant in program._variants[::-1] if isinstance(variant, NativeExecutable)]
    kept: dict[object, Artifact] = {}

    def keep(artifact: Artifact | None) -> None:
        if artifact:
            keep(artifact.lender)
            weights = artifact.weights_digest, artifact.lender and artifact.lender.weights_digest
            ports = *artifact.inputs.items(), *artifact.outputs.items()
            kept.setdefault((artifact.program.code, weights, ports), artifact)

    for artifact in (usual, *unused_variants, *used):
        keep(artifact)
    variants = tuple(artifact for artifact in kept.values() if artifact is not usual)
    return Entry(usual, program._inputs, program._outputs, variants) if kept else None


class Fingerprint:
    """Of a file that may be needed again. Only its contents count: `chmod`, `touch` or a link is no change.

    The digest has to be taken now, while the contents are there. The cache remembers it for other processes.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._identity, self._digest = identity(path), None
        with suppress(OSError):  # a pipe has no digest
            self._digest = file_digest(os.fspath(path), cache_folder())

    def require_unchanged(self, path: str | os.PathLike[str]) -> None:
        with suppress(OSError):
            if (
                identity(path) == self._identity
                or file_digest(os.fspath(path), cache_folder()) == self._digest
            ):
                return
        raise ModelError(f"{path} is needed again, but has changed since it was compiled")
