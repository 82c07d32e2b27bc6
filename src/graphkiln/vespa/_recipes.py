"""Expressions and rank profiles as the source of a program that can be saved."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.profile import application_root
from graphkiln.frontends.vespa.ranker import Ranker
from graphkiln.frontends.vespa.source import path_inside, recording_files
from graphkiln.ir import Module
from graphkiln.options import Options
from graphkiln.recipes import Recipe, changed_file
from graphkiln.runtime.digests import identity
from graphkiln.runtime.program import Tensors
from graphkiln.runtime.saved import Bundle
from graphkiln.vespa._rankers import expression_ranker, profile_ranker


class Ranking:
    """`arguments` are those of `vespa.compile`, or of `vespa.load` with the path relative to `root`."""

    cacheable = True
    unpacked: tempfile.TemporaryDirectory[str]  # a saved program's files, which last as long as this does

    def __init__(self, arguments: dict[str, Any], root: Path) -> None:
        with recording_files() as read:
            self._ranker = _ranker(arguments, root)
            self._usual = self._ranker.lower()
        self.inputs, self.outputs = self._usual.specs, self._usual.module.outputs
        self.files: list[Path] = []
        self.identities = {path: identity(str(path)) for path in read}

    def lower(self, example: Tensors | None = None) -> Module:
        return self._usual.module if example is None else self._ranker.lower(example).module


class RankingRecipe(Recipe):
    def __init__(self, arguments: dict[str, Any], options: Options) -> None:
        self.options, self._root = options.checked(), Path()
        if "path" in arguments:
            self._root = application_root(Path(arguments["path"]))
            arguments["path"] = Path(os.path.relpath(arguments["path"], self._root)).as_posix()
        self._arguments, self._ranking = arguments, Ranking(arguments, self._root)
        self._root = self._root.resolve()
        arguments["inputs"] = dict(arguments["inputs"] or {})

    def read(self) -> Ranking:
        return self._ranking

    def bundle(self) -> Bundle:
        files = {}
        for path, known in self._ranking.identities.items():
            if not (path.exists() and identity(str(path)) == known):
                raise changed_file(path)
            if not path.is_relative_to(self._root):
                raise ModelError(f"{path} cannot be saved, since it is outside {self._root}")
            files[path.relative_to(self._root).as_posix()] = path.read_bytes()
        return Bundle("vespa", self._arguments, files)


def read_bundle(bundle: Bundle) -> Ranking:
    folder = tempfile.TemporaryDirectory(prefix="graphkiln-")
    root = Path(folder.name)
    try:
        path_inside(root, root, bundle.arguments.get("path", ""))
        for name, contents in bundle.files.items():
            path = path_inside(root, root, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        ranking = Ranking(bundle.arguments, root)
    except (OSError, KeyError, TypeError) as error:
        raise ModelError(f"cannot unpack the saved rank profile: {error}") from None
    ranking.unpacked = folder
    return ranking


def _ranker(arguments: dict[str, Any], root: Path) -> Ranker:
    inputs, batch = arguments["inputs"], arguments["batch"]
    if "path" in arguments:
        return profile_ranker(
            root / arguments["path"], arguments["outputs"], arguments["profile"], inputs, batch
        )
    return expression_ranker(arguments["expression"], inputs, batch)
