"""Checks an export by loading it and comparing it with the model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.vespa.language.types import Type
from graphkiln.ir import Array, Module, TensorType, run_graph
from graphkiln.ops.shape_rules import concrete
from graphkiln.vespa._loading import profile_outputs
from graphkiln.vespa.exporter.bindings import Bindings
from graphkiln.vespa.exporter.deployment import require_deployable

TOLERANCE = 1e-3  # as a share of an output's largest magnitude
NARROW_TOLERANCE = 5e-2  # where the model rounds to 16 bits and the expressions do not

_FLOOR = 1e-6
_INTEGER_RANGES = ((0, 8), (0, 2), (1, 2), (0, 1))  # tried in turn until the model accepts them as indices


def verify(model: Module, profile: Path, bindings: Bindings, outputs: Mapping[str, str]) -> None:
    """`outputs` gives the function for each of the model's outputs."""
    types = {name: str(type) for name, type in bindings.features.items()}
    exported = profile_outputs(profile, list(outputs.values()), None, types, ())
    require_deployable(exported.profile)
    module = exported.lower().module
    features, expected = _example(model, bindings)
    arrays = run_graph(module.graph, [features[name] for name in module.inputs])
    results = dict(zip(module.output_names, arrays, strict=True))
    tolerance = NARROW_TOLERANCE if _has_narrow_floats(model) else TOLERANCE
    for (name, function), array in zip(outputs.items(), expected, strict=True):
        want, got = array.astype(np.float64), results[function].astype(np.float64)
        allowed = np.abs(want[np.isfinite(want)]).max(initial=0) * tolerance
        if got.shape != want.shape or not np.allclose(got, want, 0, allowed + _FLOOR, equal_nan=True):
            raise ModelError(
                f"the exported expressions and the model disagree on output {name!r} for random inputs, "
                "so nothing was written"
            )


def _has_narrow_floats(model: Module) -> bool:
    types = (value.type for node in model.graph.walk() for value in node.outputs)
    return any(isinstance(type, TensorType) and type.dtype.wide is not type.dtype for type in types)


def _example(model: Module, bindings: Bindings) -> tuple[dict[str, Array], list[Array]]:
    """Random features, and what the model makes of them."""
    random = np.random.default_rng(0)
    read_as = {
        feature: value.dtype
        for value in model.graph.inputs
        if value.name in bindings.modules
        for feature in bindings.modules[value.name].inputs
    }

    def draw(name: str, type: Type, whole: tuple[int, int]) -> Array:
        """Numbers that both the feature and the model's input can hold."""
        dtype = read_as[name]
        cells = random.standard_normal(type.shape) if dtype.is_float else random.integers(*whole, type.shape)
        return cells.astype(dtype.numpy).astype(np.float64).astype(type.dtype.numpy)

    failure = None
    for whole in _INTEGER_RANGES:
        features = {name: draw(name, type, whole) for name, type in bindings.features.items()}
        inputs = []
        for value in model.graph.inputs:
            if source := bindings.modules.get(value.name):
                (array,) = run_graph(source.graph, [features[name] for name in source.inputs])
            else:
                array = np.zeros(0)  # an empty input reads nothing
            inputs.append(array.reshape(concrete(value.shape)).astype(value.dtype.numpy))
        try:
            return features, run_graph(model.graph, inputs)
        except InputError as error:
            failure = error
    raise ModelError(f"the export cannot be checked, since the model refuses random inputs: {failure}")
