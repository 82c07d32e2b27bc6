"""Runs a profile's phases on logged hits, in the way that Vespa runs them on those that match a query."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphkiln.compilation.recipe import refusing_without_memory
from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.vespa.profiles.profile import PHASES, Profile
from graphkiln.frontends.vespa.profiles.schema import read_profile
from graphkiln.ir import Array
from graphkiln.runtime.options import Options
from graphkiln.vespa._loading import name_list, profile_path
from graphkiln.vespa.reranking.results import LoggedHit, feature_key, read_results
from graphkiln.vespa.reranking.scoring import SCORE_SO_FAR, MissingFeature, Scorer, logged_scores

_USUAL_RERANK_COUNT = 100  # Vespa's default, for both of the later phases
_REQUEST_PREFIXES = ("input.", "ranking.features.")  # as a feature is named in a request to Vespa


@dataclass(frozen=True)
class Hit:
    """What a profile makes of one logged hit. Places count from 1."""

    result: int  # which of the results it is in, from 0
    id: str
    old_place: int
    old_score: float
    new_place: int | None  # None if `rank-score-drop-limit` drops it
    new_score: float


@refusing_without_memory()
def rerank(
    profile: str | os.PathLike[str],
    result: str | os.PathLike[str] | Mapping[str, Any] | list[Mapping[str, Any]],
    query: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    name: str | None = None,
    inputs: Mapping[str, str] | None = None,
    recompute: Sequence[str] = (),
    target: str = "cpu",
    threads: int | None = None,
) -> list[Hit]:
    """Rank the hits of Vespa's results again. They come back result by result, each in its new order.

    Args:
        profile: A `.profile` file, or a schema.
        result: A file of Vespa's result JSON, or of JSON Lines of it; a parsed result; or a list of those.
        query: The values of the query's features, for all results, or a list with those for each.
        name: Which of a schema's rank profiles.
        inputs: The types of features that neither the files nor their own values state.
        recompute: Functions to compute from their inputs, though the hits have logged values for them.
        target: As for `load`.
        threads: As for `load`.
    """
    rules = read_profile(profile_path(profile), name)
    rules.declare(inputs or {})
    rules.features = {key: replace(x, name=key) for key, x in rules.features.items()}  # as the hits name them
    if not rules.phases:
        raise ModelError(f"the profile in {profile} has no phase to run")
    scorer = Scorer(rules, name_list(recompute), Options(target, threads).checked())
    results = read_results(result)
    ranked = []
    for number, (hits, own) in enumerate(zip(results, _queries(query, len(results)), strict=True)):
        scores, order = _ranked(rules, scorer, hits, own) if hits else (np.zeros(0), [])
        places = {index: place for place, index in enumerate(order, 1)}
        dropped = [index for index in range(len(hits)) if index not in places]
        for index in order + dropped:
            hit, score = hits[index], float(scores[index])
            ranked.append(Hit(number, hit.id, index + 1, hit.relevance, places.get(index), score))
    return ranked


def _queries(query: Any, count: int) -> list[dict[str, Any]]:
    queries = query if isinstance(query, list | tuple) else [{} if query is None else query] * count
    if len(queries) != count or not all(isinstance(each, Mapping) for each in queries):
        raise InputError(
            f"the query is a dict of features, or a list with one for each of the {count} result(s)"
        )
    return [{name: each[key] for key in each if (name := _query_feature(str(key)))} for each in queries]


def _query_feature(key: str) -> str | None:
    for prefix in _REQUEST_PREFIXES:
        key = key.removeprefix(prefix)
    return feature_key(key if "(" in key or key.startswith("$") else f"query({key})")


def _ranked(
    profile: Profile, scorer: Scorer, hits: Sequence[LoggedHit], query: Mapping[str, Any]
) -> tuple[Array, list[int]]:
    """Each hit's last score, and the hits that are left, best first."""
    first = _first_scores(profile, scorer, hits, query)
    scores, order = first.copy(), np.arange(len(hits))
    for phase in PHASES:
        if phase != "first-phase" and phase in profile.phases:
            count = _setting(profile, phase, "rerank-count", _USUAL_RERANK_COUNT)
            best, rest = np.split(order, [int(min(count, len(order))) if count >= 0 else _USUAL_RERANK_COUNT])
            if len(best):
                known = {"firstPhase": first[best], SCORE_SO_FAR: scores[best]}
                scores[best] = scorer.scores(phase, [hits[index] for index in best], query, known)
                scores[rest] = _rescaled(scores[rest], known[SCORE_SO_FAR], scores[best])
        order = order[~(scores[order] <= _setting(profile, phase, "rank-score-drop-limit", math.nan))]
        order = order[np.argsort(-scores[order], kind="stable")]  # NaN sorts last
    return scores, order.tolist()


def _first_scores(
    profile: Profile, scorer: Scorer, hits: Sequence[LoggedHit], query: Mapping[str, Any]
) -> Array:
    """Computed if they can be, and otherwise as they were logged."""
    relevance = np.array([hit.relevance for hit in hits])
    is_logged = all("firstPhase" in hit.features for hit in hits)
    if "first-phase" in profile.phases:
        try:
            return scorer.scores("first-phase", hits, query, {SCORE_SO_FAR: relevance})
        except MissingFeature:
            if not is_logged:
                raise
    return logged_scores(hits, "firstPhase") if is_logged else relevance


def _rescaled(rest: Array, old: Array, new: Array) -> Array:
    """Moves the hits that a phase did not reach below those that it did, if they could pass any."""
    (old_low, old_high), (new_low, new_high) = ((np.fmin.reduce(x), np.fmax.reduce(x)) for x in (old, new))
    if not new_low < old_low:
        return rest
    with np.errstate(all="ignore"):
        scale = max(new_high - new_low, 1) / max(old_high - old_low, 1)
        return rest * scale + (new_low - old_low * scale)


def _setting(profile: Profile, phase: str, name: str, default: float) -> float:
    if (text := profile.settings.get((phase, name))) is None:
        return default
    try:
        return float(text.text)
    except ValueError:
        raise text.error(f"{name} is a number, not {text.text!r}") from None
