"""A program as a C library: an object file, a header and the weights."""

from __future__ import annotations

import re
import struct
import zlib

from graphkiln.ir import Module
from graphkiln.runtime.options import Options
from graphkiln.targets.cpu import prepare_native, write_program
from graphkiln.targets.cpu.library.entry import Entry
from graphkiln.targets.cpu.library.header import write_header
from graphkiln.targets.cpu.program.weights import gather_weights
from graphkiln.targets.cpu.toolchain.llvm import compile_object


def build_library(module: Module, options: Options, name: str) -> dict[str, list[bytes | memoryview]]:
    """The pieces of each file, by its extension. The functions' names start with `name`."""
    prefix = re.sub("[^A-Za-z0-9]", "_", name)
    if not prefix[:1].isalpha():
        prefix = f"model_{prefix}"
    module = prepare_native(module)
    program = write_program(module.graph, options)
    weights = gather_weights(program.layout.weight_offsets.items(), program.layout.weight_bytes).data
    tag = zlib.crc32(weights)  # the file's last word, by which the code knows its own weights
    entry = Entry(program, len(weights) + 8, tag)
    entry.define(prefix)
    return {
        ".o": [compile_object(program.unit, "linux")],
        ".h": [write_header(prefix, module, entry.rank, options.chosen_cpu).encode()],
        ".weights": [weights, struct.pack("<Q", tag)],
    }
