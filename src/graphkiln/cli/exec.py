"""`graphkiln exec`."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from typing import Annotated

import typer

from graphkiln.compat import STAND_INS
from graphkiln.errors import GraphkilnError

SETTINGS = {"allow_interspersed_args": False}  # options after the command's name are its own


def exec(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="Such as: python app.py")],
) -> None:
    """Run a Python program with graphkiln in ONNX Runtime's place, and no change to its code."""
    if (program := shutil.which(command[0])) is None:
        raise GraphkilnError(f"cannot run {command[0]}: there is no such command, or it is not executable")
    search_path = os.pathsep.join(filter(None, [STAND_INS, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    if sys.platform == "win32":  # there, `execve` does not wait for the program
        raise typer.Exit(subprocess.call([program, *command[1:]], env=environment))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execve(program, command, environment)
