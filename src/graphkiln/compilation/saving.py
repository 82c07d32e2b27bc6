"""What goes into a saved program. `runtime/saved.py` lays it out as a `.kiln` file."""

from __future__ import annotations

import os
from typing import IO, NamedTuple

from graphkiln.runtime.entries import Entry
from graphkiln.runtime.options import Options
from graphkiln.runtime.saved import Bundle, replacing, write_saved


class Contents(NamedTuple):
    source: Bundle
    options: Options
    code: Entry | None  # without it, each load compiles the source
    cpu: str  # what the code was compiled for

    def write(self, file: IO[bytes]) -> None:
        options = self.options._asdict() | {"winograd": bool(self.options.winograd)}
        del options["threads"]  # they belong to the machine that loads it
        write_saved(file, self.source, options, self.code, self.cpu)

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as file:
            self.write(file)
