"""`graphkiln onnx --list`, under `migraphx-driver`'s name for it."""

from __future__ import annotations

from typing import Annotated

import typer

from graphkiln.cli.reports import print_lines


def onnx(listed: Annotated[bool, typer.Option("--list", "-l", help="The default.")] = True) -> None:
    """List the ONNX operators that graphkiln supports."""
    from graphkiln.compat.migraphx import get_onnx_operators

    print_lines("\n".join(get_onnx_operators()))
