"""Opens a saved program: runs the code in it if that suits this machine, or else compiles its source."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from graphkiln.compilation.building import Builder
from graphkiln.compilation.caching import cache_slot, compile_cached
from graphkiln.compilation.recipe import BUNDLE_READERS, Recipe, entry_of
from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.runtime.artifact import Artifact
from graphkiln.runtime.entries import Entry
from graphkiln.runtime.options import Options
from graphkiln.runtime.processor import can_run
from graphkiln.runtime.program import Executable, Program, Tensors
from graphkiln.runtime.saved import Bundle, Saved

if TYPE_CHECKING:
    from graphkiln.compilation.variants import Lowerable


class SavedRecipe(Recipe):
    """`recompile` is as for `graphkiln.load`."""

    def __init__(self, saved: Saved, threads: int | None, recompile: bool | None) -> None:
        self._saved, self._recompile = saved, recompile
        # Another release may have saved other options, and another machine another CPU.
        known = {name: value for name, value in saved.options.items() if name in Options._fields}
        if not can_run(known.get("cpu")):
            known["cpu"] = None
        self.options = Options(**known)._replace(threads=threads).checked()
        self._has_usable_code = not recompile and saved.obstacle is None
        self._saved_variants: tuple[Artifact, ...] = ()
        if self._has_usable_code:
            # New variants may be saved beside that code, and so must ask no more of a CPU.
            self.builder = Builder(self.options, cpu=saved.cpu)

    def open(self, path: str | None = None) -> Program:
        """What has to be compiled again is cached, if it came from a file at `path`."""
        if self._has_usable_code:
            entry = self._saved.entry()
            self._saved_variants = entry.variants
            return self.program_with(entry)
        self._require_permission(self._saved.obstacle)
        return compile_cached(self, cache_slot(path, None, self.options))

    def compile(self) -> Program:
        if not self._recompile:
            import logging  # slow to import

            saved = self._saved
            logging.getLogger("graphkiln").warning("recompiling %s: %s", saved.name, saved.obstacle)
        return super().compile()

    def stored_variants(self) -> Iterator[Executable]:
        yield from map(self.builder.executable, self._saved_variants)
        yield from super().stored_variants()

    def code_of(self, program: Program) -> Entry | None:
        return entry_of(program, self._saved_variants)

    def variant(self, example: Tensors) -> Executable:
        self._require_permission("these inputs need other code")
        return super().variant(example)

    def read(self) -> Lowerable:
        bundle = self._saved.source
        try:
            if bundle.kind not in BUNDLE_READERS:
                raise ModelError(f"its kind of source, {bundle.kind!r}, needs a newer graphkiln")
            return importlib.import_module(BUNDLE_READERS[bundle.kind]).read_bundle(bundle)
        except GraphkilnError as error:
            raise ModelError(f"{self._saved.name}: {error}") from None

    def bundle(self) -> Bundle:
        return self._saved.source

    @property
    def code_cpu(self) -> str:
        return str(self._saved.cpu) if self._has_usable_code else self.options.chosen_cpu

    def _require_permission(self, reason: str | None) -> None:
        if self._recompile is not None and not self._recompile:
            raise GraphkilnError(f"{self._saved.name} must be recompiled, which is turned off: {reason}")
