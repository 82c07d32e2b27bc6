"""A target's way from an imported graph to the parts that it generates code for.

    imported graph -> stage -> stage -> ... -> split -> native parts, with NumPy in between

Each target has one, as its `PIPELINE`. Compiling, `inspect --stage` and `verify --bisect` all follow it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from graphkiln.ir import Graph, Module
from graphkiln.passes import RewriteLog
from graphkiln.passes.pipeline import Stage, run_stages
from graphkiln.runtime.program import Executable
from graphkiln.schedule.interpreted import Interpreted
from graphkiln.schedule.segments import Compiler, Splitter

# Runs a graph in which some operators, whose names it is given, have no kernel.
Mixed = Callable[[Module, Iterable[str]], Executable]


@dataclass(frozen=True)
class Pipeline:
    stages: Mapping[str, Stage]  # in order, by the names that `inspect --stage` takes
    splitter: Splitter

    def prepare(self, graph: Graph, log: RewriteLog | None = None, count: int | None = None) -> Graph:
        """The graph after the first `count` stages, or all of them."""
        return run_stages(graph, [*self.stages.values()][:count], log)

    def build(self, module: Module, compile_part: Compiler, mixed: Mixed = Interpreted) -> Executable:
        prepared = replace(module, graph=self.prepare(module.graph))
        if self.splitter.is_native(prepared.graph):
            return compile_part(prepared)
        return self.build_in_parts(prepared, compile_part, mixed)

    def build_in_parts(
        self, prepared: Module, compile_part: Compiler, mixed: Mixed = Interpreted
    ) -> Executable:
        split = self.splitter.split(prepared.graph, compile_part)
        return mixed(replace(prepared, graph=split), self.splitter.interpreted_operators(prepared.graph))

    def native_parts(self, prepared: Graph) -> list[Graph]:
        """What `build` would generate code for. There are several if NumPy interprets operators between."""
        if self.splitter.is_native(prepared):
            return [prepared]
        parts = []

        def note(part: Module) -> Executable:
            parts.append(part.graph)
            return Executable()

        self.splitter.split(prepared, note)
        return parts
