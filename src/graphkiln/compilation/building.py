"""Makes the code for a program's graphs, and compiles nothing that the disk cache already holds.

Native code is kept by a digest of its graph: that of a variant, of a rank profile, or of one stretch between
fallbacks. The model's slot lists its variants too, so that a later process finds them with no graph at all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from graphkiln.errors import NeedsExample
from graphkiln.runtime.artifact import Artifact
from graphkiln.runtime.cache import Place
from graphkiln.runtime.entries import Entry
from graphkiln.runtime.native import NativeExecutable
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Executable
from graphkiln.runtime.slots import Slot
from graphkiln.runtime.spool import Spool

if TYPE_CHECKING:
    from graphkiln.compilation.variants import Lowerable
    from graphkiln.ir import Module


class _Shelf(NamedTuple):
    """Where new code is to be kept."""

    spool: Callable[[], Spool]
    store: Callable[[Artifact, Spool], Entry | None]


class Builder:
    """Its imports wait until they are needed, since a start from the cache needs none of them."""

    def __init__(self, options: Options, slot: Slot | None = None, *, cpu: str | None = None) -> None:
        """With `cpu`, new code is for that one, though this machine may have a better."""
        self._asked, self.slot, self._cpu = options, slot, cpu
        self._lenders: list[Artifact] = []  # each has more weights than the last; new code borrows from it

    @cached_property
    def _options(self) -> Options:
        """Only for new code: on some systems, finding the best CPU takes LLVM."""
        is_other = self._cpu and self._cpu != self._asked.chosen_cpu
        return self._asked._replace(cpu=self._cpu) if is_other else self._asked

    def executable(self, artifact: Artifact) -> NativeExecutable:
        if not self._lenders or artifact.weights.size > self._lenders[-1].weights.size:
            self._lenders.append(artifact)
        return NativeExecutable(artifact, self._asked.threads)

    def stored_variants(self) -> Iterator[Executable]:
        known = list(self._lenders)
        for place in self.slot.variant_places() if self.slot else ():
            if artifact := _loaded(place, known):
                known.append(artifact)
                yield self.executable(artifact)

    def build_usual(self, source: Lowerable) -> Executable | None:
        """None if there can be no code until a run's inputs are seen."""
        slot = self.slot if source.cacheable else None
        try:
            module = source.lower()
            return self._build(module, _in_slot(slot, source)) if slot else self.build_cached(module)
        except NeedsExample:
            if slot:
                with slot.spool() as spool:
                    slot.store(Entry(None, source.inputs, source.outputs), source.files, spool)
            return None

    def build_cached(self, module: Module, *, is_listed: bool = False) -> Executable:
        """`is_listed` is for a variant that the model's files decide."""
        if not (name := self._name_of(module)):
            return self._build(module)
        listed = self.slot.variant_place(name) if self.slot and is_listed else None
        if not (place := listed or self._place_named(name)):
            return self._build(module)

        def found() -> Executable | None:
            artifact = _loaded(place, self._lenders)
            return artifact and self.executable(artifact)

        if not (code := found()):
            with place.filling():
                code = found() or self._build(module, _in_place(place))
        if self.slot and listed and isinstance(code, NativeExecutable):
            self.slot.list_variant(name)
        return code

    def _build(self, module: Module, shelf: _Shelf | None = None) -> Executable:
        from graphkiln.compilation.variants import as_asked, build
        from graphkiln.ir import Module
        from graphkiln.support.progress import showing_progress

        if self._options.target != "cpu":
            return build(module, self._options)
        from graphkiln.targets import cpu

        with showing_progress("compiling"):
            module = as_asked(module, self._options)
            module = Module(cpu.prepare(module.graph), module.output_names)
            if not cpu.PIPELINE.splitter.is_native(module.graph):
                return cpu.PIPELINE.build_in_parts(module, self._stretch)
            lender = self._lenders[-1] if self._lenders else None
            return self.executable(self._artifact(module, lender, shelf))

    def _stretch(self, module: Module) -> Executable:
        place = self._place_named(name) if (name := self._name_of(module)) else None
        artifact = _loaded(place, []) if place else None
        artifact = artifact or self._artifact(module, None, _in_place(place) if place else None)
        return NativeExecutable(artifact, self._options.threads)

    def _artifact(self, module: Module, lender: Artifact | None, shelf: _Shelf | None) -> Artifact:
        """As mapped from the cache if it can be kept there, so that processes share its weights."""
        from graphkiln.targets import cpu

        if not shelf:
            return cpu.build_artifact(module, self._options, lender)
        with shelf.spool() as spool:
            entry = shelf.store(artifact := cpu.build_artifact(module, self._options, lender, spool), spool)
        return (entry and entry.usual) or artifact

    def _name_of(self, module: Module) -> str | None:
        from graphkiln.ir.digest import module_digest

        return module_digest(module) if self._options.target == "cpu" else None

    def _place_named(self, name: str) -> Place | None:
        with suppress(OSError):
            return Place.root(self._options.code_settings).within(name)
        return None


def _loaded(place: Place, lenders: list[Artifact]) -> Artifact | None:
    entry = place.load(lenders)
    return entry and entry.usual


def _in_place(place: Place) -> _Shelf:
    return _Shelf(place.spool, lambda artifact, spool: place.store(Entry.of(artifact), spool))


def _in_slot(slot: Slot, source: Lowerable) -> _Shelf:
    def store(artifact: Artifact, spool: Spool) -> Entry | None:
        return slot.store(Entry(artifact, source.inputs, artifact.outputs), source.files, spool)

    return _Shelf(slot.spool, store)
