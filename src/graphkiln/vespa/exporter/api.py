"""From an ONNX model to a rank profile in an application package."""

from __future__ import annotations

import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from graphkiln.compilation.onnx_recipe import Shapes
from graphkiln.compilation.recipe import refusing_without_memory
from graphkiln.errors import GraphkilnError, InputError, ModelError
from graphkiln.frontends.vespa.profiles.profile import Profile
from graphkiln.frontends.vespa.profiles.schema import read_declarations
from graphkiln.ir import Module, Value
from graphkiln.vespa._loading import name_list
from graphkiln.vespa.exporter.bindings import Binding, Bindings, bind_inputs
from graphkiln.vespa.exporter.check import verify
from graphkiln.vespa.exporter.deployment import NOT_FOR_PROFILES
from graphkiln.vespa.exporter.flatten import flatten
from graphkiln.vespa.exporter.folder import Package
from graphkiln.vespa.exporter.identifiers import Identifiers
from graphkiln.vespa.exporter.precision import precision_warnings
from graphkiln.vespa.exporter.script import write_script
from graphkiln.vespa.exporter.translate import translate

if TYPE_CHECKING:
    from onnx import ModelProto

Model: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto"

_USUAL_SCHEMA = "doc"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,127}")


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    profile: Path
    inputs: dict[str, str]  # the feature or expression that each of the model's inputs reads
    outputs: dict[str, str]  # the function that computes each of its outputs
    files: list[Path]
    warnings: list[str]


@refusing_without_memory()
def export(
    model: Model,
    folder: str | os.PathLike[str],
    shapes: Shapes | None = None,
    *,
    bind: Mapping[str, Binding] | None = None,
    inputs: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    name: str | None = None,
    schema: str | None = None,
    overwrite: bool = False,
    check: bool = True,
) -> Export:
    """Write a model as the rank profile `schemas/<schema>/<name>.profile`, with its constants, in `folder`.

    `shapes` pins the inputs' axes; a leading batch axis is 1 by default. An input is a query feature unless
    `bind` maps it to an attribute, an expression, or a list of scalar features. `inputs` gives the types of
    the features in those expressions, where the schema does not. `outputs` picks some of the model's.
    """
    from graphkiln.vespa.exporter.reading import pinned_module  # onnx is slow to import

    folder, stem = Path(folder), Path(model).stem if isinstance(model, str | os.PathLike) else "model"
    name = _checked_name(name or Identifiers(["default", "unranked"]).new(stem, unless=NOT_FOR_PROFILES))
    schema = _checked_name(schema or _only_schema(folder))
    schema_path = Path("schemas", f"{schema}.sd")
    known = read_declarations(folder / schema_path) if (folder / schema_path).exists() else None
    module = _with_outputs(pinned_module(model, shapes), outputs)

    declared = Profile(folder, dict(known.features) if known else {})
    declared.declare(inputs or {})
    bindings = bind_inputs(module.graph.inputs, bind or {}, declared)
    package, functions, notes = _package(module, bindings, schema, name)
    files = dict(package.files())
    if known is None:
        files[schema_path] = package.schema_text()
    else:
        notes += [
            f"{schema_path} needs 'field {field} type {type}' as an attribute"
            for field, type in package.fields.items()
            if f"attribute({field})" not in known.features
        ]
    if not overwrite and (existing := [path for path in files if os.path.lexists(folder / path)]):
        raise GraphkilnError(f"{folder / existing[0]} exists; choose another name, or ask to overwrite it")

    with _staged(folder, files) as staging:
        if check:
            verify(module, staging / package.profile_path, bindings, functions)
    for note in notes:
        warnings.warn(note, stacklevel=3)  # past the decorator
    sources = {key: source.text for key, source in bindings.sources.items()}
    return Export(folder / package.profile_path, sources, functions, [folder / path for path in files], notes)


def _checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a profile or a schema: use letters, digits and underscores")
    if name in NOT_FOR_PROFILES:
        raise InputError(f"{name!r} cannot name a profile or a schema: Vespa takes it for a keyword")
    return name


def _only_schema(folder: Path) -> str:
    names = sorted(path.stem for path in folder.glob("schemas/*.sd"))
    if len(names) > 1:
        raise InputError(f"{folder} has several schemas; say which gets the profile: {', '.join(names)}")
    return names[0] if names else _USUAL_SCHEMA


def _with_outputs(module: Module, names: Sequence[str] | None) -> Module:
    if names is None:
        return module
    names, values = name_list(names), dict(zip(module.output_names, module.graph.outputs, strict=True))
    if not names or any(name not in values for name in names):
        raise InputError(f"`outputs` is {names!r}, but the model's are {', '.join(map(repr, values))}")
    chosen = {name: values[name] for name in names}
    return Module(replace(module.graph, outputs=tuple(chosen.values())).pruned(), tuple(chosen))


def _package(
    module: Module, bindings: Bindings, schema: str, name: str
) -> tuple[Package, dict[str, str], list[str]]:
    """The package, the function for each output, and the warnings."""
    graph = flatten(module.graph)
    results = dict(zip(module.output_names, graph.outputs, strict=True))
    if empty := [key for key, value in results.items() if value.tensor.size == 0]:
        raise ModelError(f"output {empty[0]!r} is empty, and Vespa has no empty dense tensors")
    terms = dict(zip(results, translate(graph, bindings.sources), strict=True))
    script, functions = write_script(terms, name, bindings.words)

    types = {feature: str(type) for feature, type in bindings.features.items()}
    queries = {feature: type for feature, type in types.items() if feature.startswith("query(")}
    attributes = filter(None, (re.fullmatch(r"attribute\((\w+)\)", feature) for feature in types))
    fields = {found[1]: types[found[0]] for found in attributes}
    notes = precision_warnings(graph)
    if len(queries) == len(types):
        notes.append("nothing depends on the document, so all get one score; bind an input to an attribute")
    scored = next((key for key, value in results.items() if _is_score(value)), None)
    shown = [function for key, function in functions.items() if key != scored]
    score = None if scored is None else f"sum({functions[scored]})"
    return Package(schema, name, script, queries, fields, score, shown), functions, notes


def _is_score(value: Value) -> bool:
    return value.dtype.is_float and value.tensor.size == 1


@contextmanager
def _staged(folder: Path, files: Mapping[Path, Iterable[str]]) -> Iterator[Path]:
    """Writes the files to a scratch folder, and moves them into `folder` if the block succeeds."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
            for path, pieces in files.items():
                (staging / path).parent.mkdir(parents=True, exist_ok=True)
                with (staging / path).open("w", encoding="utf-8", newline="\n") as file:
                    file.writelines(pieces)
            yield Path(staging)
            for path in files:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                os.replace(staging / path, folder / path)
    except OSError as error:
        raise GraphkilnError(f"cannot write to {folder}: {error.strerror}") from None
