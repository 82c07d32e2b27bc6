"""Stands between a caller's features and the arrays that a compiled profile takes and gives."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.errors import GraphkilnError, InputError, ModelError
from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.mapped.ports import COUNTS, LABELS
from graphkiln.frontends.vespa.mapped.values import Blocks, from_collection
from graphkiln.frontends.vespa.outputs import Lowered
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program, Tensors
from graphkiln.signature import Spec
from graphkiln.vespa._feature_values import is_batch, strings_as_numbers
from graphkiln.vespa._tensor import Tensor, blocks_of

if TYPE_CHECKING:
    from graphkiln.runtime.profile import Profile


def adapted(program: Program, lowered: Lowered) -> Program:
    """A program that deals only in dense arrays stays as it is, so that a run is one native call."""
    types = (*lowered.input_types.values(), *lowered.output_types.values())
    is_plain = not lowered.tree_models and not any(type.mapped for type in types)
    return program if is_plain else ProfileProgram(program, lowered)


def program_for(lowered: Lowered, options: Options) -> Program:
    """For just the inputs that it was lowered for, so it has no variant."""
    from graphkiln.compilation.variants import build  # a start from the cache has no use for the passes

    code = build(lowered.module, options.checked())
    return adapted(Program(lowered.specs, code.outputs, code, lambda example: code), lowered)


class ProfileProgram(Program):
    """Takes and gives mapped tensors, and lets a run give a tree model's score in place of its inputs."""

    def __init__(self, arrays: Program, lowered: Lowered) -> None:
        vars(self).update(vars(arrays))  # so it reports its fallbacks as that program does
        self._arrays, self._lowered, self._needed = arrays, lowered, lowered.needed
        self._mapped_inputs = {name: type for name, type in lowered.input_types.items() if type.mapped}
        self._mapped_outputs = {name: type for name, type in lowered.output_types.items() if type.mapped}
        self._converts = bool(self._mapped_outputs or self._mapped_inputs.keys() & self._needed.keys())
        self._unusual = {*self._mapped_inputs, *lowered.tree_models}
        # What a run that gives scores needs shows only when its variant is lowered, which checks for it.
        self._with_scores = Program.__new__(Program)
        optional = {name: spec._replace(required=False) for name, spec in lowered.specs.items()}
        vars(self._with_scores).update(vars(arrays), _inputs=optional)

    @property
    def inputs(self) -> dict[str, Spec]:
        specs = _as_features(self._arrays.inputs, self._mapped_inputs)
        for feature, source in self._lowered.collections.items():
            del specs[feature]
            shape = ("documents",) if feature + COUNTS in self._inputs else ()
            specs[source] = Spec("object", shape, "collection")
        return specs

    @property
    def outputs(self) -> dict[str, Spec]:
        return _as_features(self._arrays.outputs, self._mapped_outputs)

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> Tensors:
        if not self._converts and isinstance(inputs, dict) and self._unusual.isdisjoint(inputs):
            return self._arrays.run(inputs, out)
        if isinstance(out, Mapping) and (mapped := out.keys() & self._mapped_outputs.keys()):
            raise InputError(f"`out` names {mapped.pop()!r}, which is a mapped tensor and not an array")
        program, arrays, hashed = self._prepared(inputs)
        results = program.run(arrays, out)
        for name, type in self._mapped_outputs.items():
            ids, cells = results.pop(name + LABELS), results[name]
            if (counts := results.pop(name + COUNTS, None)) is None:
                results[name] = Tensor._of(type, Blocks(ids, cells, hashed))
                continue
            ends = np.cumsum(counts).tolist()
            parts = map(slice, [0, *ends], ends)
            results[name] = [Tensor._of(type, Blocks(ids[:, part], cells[part], hashed)) for part in parts]
        return results

    def profile(self, inputs: Mapping[str, Any], runs: int = 10) -> Profile:
        program, arrays, _ = self._prepared(inputs)
        return program.profile(arrays, runs)

    def release_memory(self) -> None:
        self._arrays.release_memory()
        self._with_scores.release_memory()

    def save(self, path: str | os.PathLike[str]) -> None:
        if self._converts:
            raise GraphkilnError("a program that takes or gives mapped tensors can be pickled, but not saved")
        self._arrays.save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._arrays,)

    def _prepared(self, inputs: Mapping[str, Any]) -> tuple[Program, Mapping[str, Any], dict[int, str]]:
        """The program to run, its arrays, and the text of every label that its results can have."""
        if not isinstance(inputs, Mapping):
            raise InputError(f"inputs go in a dict, not a {type(inputs).__name__}")
        arrays, hashed = dict(inputs), dict(self._lowered.hashed) if self._mapped_outputs else {}
        gives_scores = any(name in inputs for name in self._lowered.tree_models)
        for name, mapped in self._mapped_inputs.items():
            key = name if name in inputs else self._lowered.collections.get(name, name)
            if key in inputs:
                parts = self._read(name, key, inputs[key])
                arrays |= _arrays(name, parts, mapped, is_batched=name + COUNTS in self._inputs)
                if self._mapped_outputs:  # the results of one batch share a table, which is copied once
                    for table in {id(part.hashed): part.hashed for part in parts}.values():
                        hashed.update(table)
            elif name in self._needed and not gives_scores:
                raise InputError(f"missing input {key!r}, for {mapped}")
        for source in inputs.keys() & self._lowered.collections.values():
            if source in self._needed:  # a field of one string can be read as a number too
                arrays[source] = strings_as_numbers(inputs[source])
            else:
                del arrays[source]
        return self._with_scores if gives_scores else self._arrays, arrays, hashed

    def _read(self, name: str, key: str, value: Any) -> list[Blocks]:
        """A part for each document. `key` is the feature's own name, or that of the collection behind it."""
        type, is_batched = self._mapped_inputs[name], name + COUNTS in self._inputs
        if is_batched and not is_batch(value):
            raise InputError(
                f"input {key!r} is in the batch, so it needs a list with a value for each document"
            )
        parts: list[Blocks] = []
        try:
            for each in value if is_batched else [value]:
                parts.append(blocks_of(each, type) if key == name else from_collection(name, each, type))
        except ModelError as error:
            document = f", document {len(parts)}" if is_batched else ""
            raise InputError(f"input {key!r}{document}: {error}") from None
        return parts


def _unpickle(arrays: Any) -> Program:
    """Pickles name this function, so it stays here."""
    return arrays._keeper.read().adapted(arrays)


def _arrays(name: str, parts: list[Blocks], type: Type, *, is_batched: bool) -> Tensors:
    if not is_batched:
        return {name: parts[0].cells, name + LABELS: parts[0].ids}
    no_cells, no_ids = np.zeros((0, *type.shape), type.dtype.numpy), np.zeros((len(type.mapped), 0), np.int64)
    return {
        name: np.concatenate([no_cells, *(part.cells for part in parts)]),
        name + LABELS: np.concatenate([no_ids, *(part.ids for part in parts)], 1),
        name + COUNTS: np.array([len(part.cells) for part in parts], np.int64),
    }


def _as_features(specs: dict[str, Spec], mapped: Mapping[str, Type]) -> dict[str, Spec]:
    """With one spec for each mapped tensor, whose shape has the name of each mapped dimension."""
    for name in mapped.keys() & specs.keys():
        del specs[name + LABELS]
        documents = ["documents"] if specs.pop(name + COUNTS, None) else []
        shape = (*documents, *(size or dimension for dimension, size in mapped[name].all_dimensions))
        specs[name] = specs[name]._replace(shape=shape, kind="mapped tensor")
    return specs
