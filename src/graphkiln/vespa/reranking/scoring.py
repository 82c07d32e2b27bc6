"""Scores logged hits by one phase of a profile, compiled for the features that were logged."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.vespa.language.syntax import string_value
from graphkiln.frontends.vespa.language.types import SCALAR, Type
from graphkiln.frontends.vespa.outputs import Lowered, Outputs
from graphkiln.frontends.vespa.profiles.profile import PHASE_FEATURES, Profile
from graphkiln.ir import Array
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program
from graphkiln.vespa._adapter import program_for
from graphkiln.vespa._feature_values import (
    as_batch,
    collection_value,
    feature_value,
    stated_type,
    typed_value,
    with_strings_hashed,
)
from graphkiln.vespa._loading import OnnxReader
from graphkiln.vespa._tensor import Tensor
from graphkiln.vespa.reranking.results import LoggedHit, feature_key

SCORE_SO_FAR = "relevanceScore"

Given = frozenset[tuple[str, str | None]]  # features, each with the type that its value states


class MissingFeature(InputError):
    """A hit or the query lacks something that a phase reads."""


class Scorer:
    """Many results share its compiled code. The functions in `recompute` ignore their logged values."""

    def __init__(self, profile: Profile, recompute: Collection[str], options: Options) -> None:
        self._profile, self._options = profile, options
        self._recompute = {feature_key(name) or name for name in recompute}
        for name in self._recompute - {*profile.functions, *PHASE_FEATURES}:
            if "(" not in name:  # or else it is a model's score, such as lightgbm(..)
                raise InputError(f"the profile has no function {name!r} to recompute")
        self._lowered: dict[tuple[str, Given], Lowered] = {}
        self._programs: dict[tuple[str, frozenset[tuple[str, Type]]], Program] = {}  # by what they read

    def scores(
        self, phase: str, hits: Sequence[LoggedHit], query: Mapping[str, Any], known: Mapping[str, Array]
    ) -> Array:
        """`known` has `SCORE_SO_FAR`, and the scores of any earlier phases that all these hits have had."""
        logged = {name: value for hit in reversed(hits) for name, value in hit.features.items()}
        logged = {name: value for name, value in logged.items() if name not in self._recompute}
        logged_query = {name: value for name, value in logged.items() if name.startswith("query(")}
        query = logged_query | with_strings_hashed(self._profile, query)
        # The phases are what the caller is trying out, so their logged scores are a last resort. So is
        # computing a function that some hits have a value for, and others lack.
        preferred = {name for name in logged if PHASE_FEATURES.get(name) not in self._profile.phases}
        everywhere = {name for name in logged if all(name in hit.features for hit in hits)}
        failure = None
        for names in (preferred, preferred & everywhere, everywhere):
            values = {name: logged[name] for name in names} | query | dict(known)
            key = phase, frozenset((name, stated_type(value)) for name, value in values.items())
            if key not in self._lowered:
                self._lowered[key] = self._lower(phase, values)
            try:
                inputs = self._inputs(self._lowered[key], phase, hits, query, known)
            except MissingFeature as error:
                failure = failure or error
                continue
            return self._program(phase, self._lowered[key]).run(inputs)[phase]
        assert failure
        raise failure

    def _program(self, phase: str, lowered: Lowered) -> Program:
        """Results that differ only in values that the phase does not read share one."""
        if (key := (phase, frozenset(lowered.needed.items()))) not in self._programs:
            self._programs[key] = program_for(lowered, self._options)
        return self._programs[key]

    def _lower(self, phase: str, values: Mapping[str, Any]) -> Lowered:
        functions = {
            name: x for name, x in self._profile.functions.items() if x.parameters or name not in values
        }
        profile = replace(self._profile, functions=functions, features=dict(self._profile.features))
        for name, value in values.items():
            if name in self._profile.functions:
                profile.declare({name: stated_type(value) or self._type_of_function(name, value)})
            elif name not in profile.features and (type := stated_type(value)):
                profile.declare({name: type})
        wanted = Outputs(profile, {phase: phase}, [SCORE_SO_FAR], OnnxReader(), is_logged=True)
        return wanted.lower(values, takes_all=False)

    def _type_of_function(self, name: str, value: Any) -> str:
        """A tensor that is logged in the direct form does not state its type."""
        if isinstance(value, dict | list | str):
            with suppress(ModelError):
                wanted = Outputs(self._profile, {name: name}, [SCORE_SO_FAR], OnnxReader(), is_logged=True)
                return str(wanted.lower([SCORE_SO_FAR]).output_types[name])
        return "double"

    def _inputs(
        self,
        lowered: Lowered,
        phase: str,
        hits: Sequence[LoggedHit],
        query: Mapping[str, Any],
        known: Mapping[str, Array],
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        for name, type in lowered.needed.items():
            source = lowered.collections.get(name, name)  # what the feature is made from, or else itself
            read = partial(collection_value, name) if source != name else typed_value
            if name in known:
                inputs[name] = known[name]
            elif not source.startswith("query("):
                inputs[name] = as_batch([self._of_hit(hit, name, source, type, phase) for hit in hits], type)
            elif source in query:
                inputs[name] = _converted(read, query[source], type, f"{source} of the query")
            elif name in hits[0].features:
                inputs[name] = _logged(hits[0], name, type)
            else:
                raise MissingFeature(
                    f"{phase} needs {source}, which neither the query nor {hits[0].where} has"
                )
        return inputs

    def _of_hit(self, hit: LoggedHit, name: str, source: str, type: Type, phase: str) -> Array | Tensor:
        if name in hit.features:
            return _logged(hit, name, type)
        field = source.removeprefix("attribute(").removesuffix(")")
        if not (source.startswith("attribute(") and field in hit.fields):
            raise MissingFeature(f"{phase} needs {name}, which {hit.where} lacks; add it to match-features")
        value, declared = hit.fields[field], self._profile.features.get(name)
        if type == SCALAR and isinstance(value, str) and (declared is None or declared.is_string):
            value = string_value(value)
        read = partial(collection_value, name) if source != name else feature_value
        return _converted(read, value, type, f"field {field} of {hit.where}")


def logged_scores(hits: Sequence[LoggedHit], name: str) -> Array:
    return as_batch([_logged(hit, name, SCALAR) for hit in hits], SCALAR)


def _logged(hit: LoggedHit, name: str, type: Type) -> Array | Tensor:
    return _converted(feature_value, hit.features[name], type, f"{name} of {hit.where}")


def _converted(
    read: Callable[[Any, Type], Array | Tensor], value: Any, type: Type, what: str
) -> Array | Tensor:
    try:
        return read(value, type)
    except ModelError as error:
        raise InputError(f"{what}: {error}") from None
