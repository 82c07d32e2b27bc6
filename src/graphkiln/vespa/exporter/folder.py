"""Writes a script as the files of an application package."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphkiln.ir import Array
from graphkiln.vespa.exporter.script import Script


@dataclass(frozen=True)
class Package:
    schema: str
    name: str
    script: Script
    inputs: Mapping[str, str]  # the types of query features
    fields: Mapping[str, str]  # and of the attributes that it reads
    score: str | None  # the first phase
    shown: list[str]  # the functions that results include

    @property
    def profile_path(self) -> Path:
        return Path("schemas", self.schema, f"{self.name}.profile")

    def files(self) -> Iterator[tuple[Path, Iterator[str]]]:
        """Each file's path in the application, and its text in pieces."""
        yield self.profile_path, self._profile()
        for name, (type, values) in self.script.constants.items():
            yield Path(_constant_path(name)), _json(type, values)

    def schema_text(self) -> Iterator[str]:
        """The least that a schema needs to hold the profile."""
        yield f"schema {self.schema} {{\n    document {self.schema} {{\n"
        for name, type in self.fields.items():
            yield f"        field {name} type {type} {{\n            indexing: attribute\n        }}\n"
        yield "    }\n}\n"

    def _profile(self) -> Iterator[str]:
        constants = self.script.constants.items()
        yield f"rank-profile {self.name} {{\n"
        yield _block("inputs", [f"{name} {type}" for name, type in self.inputs.items()])
        yield _block(
            "constants", [f"{name} {type}: file: {_constant_path(name)}" for name, (type, _) in constants]
        )
        for name, expression in self.script.functions.items():
            yield _block(f"function {name}()", [f"expression: {expression}"])
        yield _block("first-phase", [f"expression: {self.score}"] if self.score else [])
        yield _block("summary-features", self.shown)
        yield "}\n"


def _constant_path(name: str) -> str:
    return f"constants/{name}.json"


def _block(head: str, lines: list[str]) -> str:
    return "".join([f"    {head} {{\n", *(f"        {line}\n" for line in lines), "    }\n"]) if lines else ""


def _json(type: str, values: Array) -> Iterator[str]:
    yield f'{{"type": "{type}", "values": '
    yield from _nested(values, "%.9g" if values.dtype == np.float32 else "%r")
    yield "}\n"


def _nested(values: Array, number: str) -> Iterator[str]:
    if values.ndim == 1:
        yield f"[{','.join([number] * len(values))}]" % tuple(values.tolist())
        return
    for position, row in enumerate(values):
        yield ",\n" if position else "["
        yield from _nested(row, number)
    yield "]"
