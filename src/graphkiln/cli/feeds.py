"""Where a command's inputs come from: files, options, or a guess."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphkiln.cli.shared_options import Several, pairs
from graphkiln.errors import InputError

if TYPE_CHECKING:
    from graphkiln.runtime.program import Program, Tensors


@dataclass
class Feeds:
    input: Annotated[
        Several,
        typer.Option(
            "--input", "-i", metavar="[NAME=]FILE", help="A .npy or .npz file. Other inputs are generated."
        ),
    ] = None
    dim: Annotated[
        Several, typer.Option("--dim", metavar="AXIS=SIZE", help="A named axis's size in generated inputs.")
    ] = None
    batch: Annotated[int, typer.Option(min=0, help="The first axis's size in generated inputs.")] = 1
    fill0: Annotated[Several, typer.Option("--fill0", metavar="NAME", help="Make this input zeros.")] = None
    fill1: Annotated[Several, typer.Option("--fill1", metavar="NAME", help="Make this input ones.")] = None
    seed: Annotated[int, typer.Option(min=0, help="For generated inputs.")] = 0

    def for_program(self, program: Program) -> Tensors:
        from graphkiln.diagnostics.samples import Wishes, suitable_inputs

        given: Tensors = {}
        for text in self.input or ():
            given |= _read(text, list(program.inputs))
        axes = pairs(self.dim, "--dim")
        if wrong := [size for size in axes.values() if not size.isdecimal()]:
            raise InputError(f"--dim takes a size, not {wrong[0]!r}")
        fills = dict.fromkeys(self.fill0 or (), 0) | dict.fromkeys(self.fill1 or (), 1)
        wishes = Wishes({name: int(size) for name, size in axes.items()}, self.batch, fills, self.seed)
        return suitable_inputs(program, given, wishes)


def _read(text: str, input_names: list[str]) -> dict[str, Any]:
    """The arrays that one `--input` gives. Both a name and a path may hold an equals sign."""
    from graphkiln.support.files import read_arrays

    name, path = "", text
    if "=" in text and not os.path.exists(text):
        known = (name for name in input_names if text.startswith(f"{name}="))
        name = max(known, key=len, default=text.partition("=")[0])
        path = text.removeprefix(f"{name}=")
    if isinstance(loaded := read_arrays(path), dict):
        return loaded
    if not name and len(input_names) != 1:
        raise InputError(f"say which input {path} is, as NAME={path}; the model takes {input_names}")
    return {name or input_names[0]: loaded}
