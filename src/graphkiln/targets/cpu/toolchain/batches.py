"""Compiles a unit on other threads, a batch of functions at a time, while the rest of it is being written.

LLVM inlines nothing here, so a function's code is the same in any batch. Batches are cut by their length
alone, and linked in order, so the image does not depend on the threads either.
"""

from __future__ import annotations

import re
from functools import partial

from graphkiln.runtime.image import Image
from graphkiln.support.threads import Crew
from graphkiln.targets.cpu.emit import Unit
from graphkiln.targets.cpu.toolchain import llvm
from graphkiln.targets.cpu.toolchain.linker import link

# In characters of LLVM's text. While the unit is being written, each call to LLVM first waits for the GIL, so
# those batches are long. The last ones are short, so that the threads finish together.
EARLY_BATCH, LATE_BATCH = 200_000, 50_000

_NAME = re.compile(r"@([\w.]+)")
_INTERNAL = re.compile(r"\A(define|@\S+ =) internal")
_HEAD = re.compile(r"define \w+ i64 @([\w.]+)(\(.*?\))|@([\w.]+) =")


class Batches:
    def __init__(self, system: str, crew: Crew) -> None:
        self._system, self._crew = system, crew
        self._taken = 0  # how many of the unit's definitions are in batches
        self._signatures: dict[str, str] = {}

    def notice(self, unit: Unit) -> None:
        """The unit has one more definition."""
        if sum(map(len, rest := unit.definitions[self._taken :])) >= EARLY_BATCH:
            self._start(unit, rest)

    def finish(self, unit: Unit) -> None:
        """The unit is complete."""
        batch: list[str] = []
        for definition in unit.definitions[self._taken :]:
            if sum(map(len, batch)) >= LATE_BATCH:
                self._start(unit, batch)
                batch = []
            batch.append(definition)
        self._start(unit, batch)

    def image(self) -> Image:
        return link(*self._crew.results())

    def _start(self, unit: Unit, definitions: list[str]) -> None:
        """Each batch may use what any other defines."""
        self._taken += len(definitions)
        heads = [head for definition in definitions if (head := _HEAD.match(definition))]
        self._signatures |= {head[1]: head[2] for head in heads if head[1]}
        used = {name for definition in definitions for name in _NAME.findall(definition)}
        elsewhere = [
            f"declare hidden i64 @{name}{self._signatures[name]} #0"
            if name in self._signatures
            else f"@{name} = external hidden constant [0 x i64]"
            for name in sorted(used.difference(unit.declarations, (head[1] or head[3] for head in heads)))
        ]
        visible = [_INTERNAL.sub(r"\1 hidden", definition, 1) for definition in definitions]
        text = unit.text([*elsewhere, *visible])
        self._crew.start(partial(llvm.compile_text, text, unit.machine, self._system))
