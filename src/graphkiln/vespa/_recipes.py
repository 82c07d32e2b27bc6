"""Expressions and rank profiles as the source of a program that can be saved."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from graphkiln.compilation.recipe import Fingerprint, Recipe, refusing_without_memory
from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.vespa.outputs import Outputs
from graphkiln.frontends.vespa.profiles.paths import application_root, path_inside, recording_files
from graphkiln.ir import Module
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program, Tensors
from graphkiln.runtime.saved import Bundle
from graphkiln.vespa._adapter import adapted
from graphkiln.vespa._loading import expression_output, profile_outputs


class LoadedProfile:
    """`arguments` are those of `vespa.compile`, or of `vespa.load` with the path relative to `root`."""

    cacheable = True
    unpacked: tempfile.TemporaryDirectory[str]  # a saved program's files, which last as long as this does

    @refusing_without_memory()
    def __init__(self, arguments: dict[str, Any], root: Path) -> None:
        with recording_files() as self._paths:
            self._wanted = _wanted_outputs(arguments, root)
            self._usual = self._wanted.lower()
        self._fingerprints = {path: Fingerprint(path) for path in self._paths.values()}
        self.inputs, self.outputs = self._usual.specs, self._usual.module.outputs
        self.files: dict[str, str] = {}

    def lower(self, example: Tensors | None = None) -> Module:
        if example is None:
            return self._usual.module
        with recording_files() as read_again:
            module = self._wanted.lower([name for name in example if name in self._usual.input_types]).module
        for path in self._fingerprints.keys() & read_again.values():
            self._fingerprints[path].require_unchanged(path)
        if missing := [name for name in module.inputs if name not in example]:
            raise InputError(f"missing input {missing[0]!r}")
        if unknown := [name for name in example if name not in module.inputs]:
            raise InputError(f"unknown input {unknown[0]!r}")
        return module

    def adapted(self, program: Program) -> Program:
        """A program that was compiled from it, as its caller sees it."""
        return adapted(program, self._usual)

    def contents(self) -> dict[Path, bytes]:
        """Of the files that it has read, by their places in the application."""
        for path, known in self._fingerprints.items():
            known.require_unchanged(path)
        return {place: path.read_bytes() for place, path in self._paths.items()}


class VespaRecipe(Recipe):
    """`arguments` are those of `vespa.compile` or of `vespa.load`, by name."""

    def __init__(self, arguments: dict[str, Any], options: Options) -> None:
        self.options, self._root = options.checked(), Path()
        if "path" in arguments:
            path = Path(os.path.abspath(arguments["path"]))
            self._root = application_root(path)
            arguments["path"] = path.relative_to(self._root).as_posix()
        self._loaded = LoadedProfile(arguments, self._root)
        self._arguments = arguments | {"inputs": dict(arguments["inputs"] or {})}

    def read(self) -> LoadedProfile:
        return self._loaded

    def bundle(self) -> Bundle:
        files = {}
        for place, contents in self._loaded.contents().items():
            if not place.is_relative_to(self._root):
                raise ModelError(f"{place} cannot be saved, since it is outside {self._root}")
            files[place.relative_to(self._root).as_posix()] = contents
        return Bundle("vespa", self._arguments, files)


def read_bundle(bundle: Bundle) -> LoadedProfile:
    folder = tempfile.TemporaryDirectory(prefix="graphkiln-")
    root, path = Path(folder.name), bundle.arguments.get("path", "")
    if not isinstance(path, str):
        raise ModelError(f"the path of its profile is {path!r}")
    path_inside(root, path)
    try:
        for name, contents in bundle.files.items():
            file = path_inside(root, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(contents)
    except (OSError, RecursionError) as error:
        raise ModelError(f"cannot unpack its rank profile: {error}") from None
    loaded = LoadedProfile(bundle.arguments, root)
    loaded.unpacked = folder
    return loaded


def _wanted_outputs(arguments: dict[str, Any], root: Path) -> Outputs:
    inputs, batch = arguments.get("inputs"), arguments.get("batch", [])
    if "path" not in arguments:
        return expression_output(arguments.get("expression", ""), inputs, batch)
    path = root / arguments["path"]
    return profile_outputs(path, arguments.get("outputs"), arguments.get("profile"), inputs, batch)
