"""Runs builders, and writes their case folders."""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from casefiles import write_case
from numpy.random import Generator

from zoo_models.exporting import reference_session
from zoo_models.inputs import Feeds

# Writes a model to the path and returns the inputs of its cases.
Builder = Callable[[Path, Generator], list[Feeds]]


def build(builder: Builder, folder: Path) -> None:
    """Make the folder outside the zoo and move it in whole, so that nothing sees half a model."""
    with tempfile.TemporaryDirectory(prefix=".zoo-", dir=folder.parent.parent) as staging:
        path = Path(staging, folder.name, "model.onnx")
        path.parent.mkdir()
        torch.manual_seed(0)
        with torch.no_grad():
            cases = builder(path, np.random.default_rng(zlib.crc32(folder.name.encode())))
        onnx.checker.check_model(path)
        reference = reference_session(path)
        names = [output.name for output in reference.get_outputs()]
        for index, feeds in enumerate(cases):
            outputs = dict(zip(names, reference.run(names, feeds), strict=True))
            if wild := [name for name, value in outputs.items() if not np.isfinite(value).all()]:
                raise ValueError(f"{wild[0]} is not finite in case {index}")
            write_case(path.parent, index, feeds, outputs)
        path.parent.rename(folder)


def main(models: Mapping[str, Builder], default: str, description: str | None) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=default, metavar="DIR", help="default: %(default)s")
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(models)}")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in models]:
        parser.error(f"no such model: {', '.join(unknown)}")
    root = args.out.expanduser().resolve()
    root.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in args.names or models:
        if (root / name / "model.onnx").exists():
            print(f"{name}: already built", flush=True)
            continue
        start = time.perf_counter()
        try:
            build(models[name], root / name)
            print(f"{name}: built in {time.perf_counter() - start:.0f} s", flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
