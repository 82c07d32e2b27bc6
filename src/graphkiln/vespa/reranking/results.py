"""Reads the hits of Vespa's result JSON, with the features that were logged for them."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.vespa.profiles.profile import canonical_feature
from graphkiln.support.files import unreadable

_FEATURE_LISTS = ("rankfeatures", "summaryfeatures", "matchfeatures")  # a later one wins
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True, eq=False)
class LoggedHit:
    id: str
    relevance: float
    features: dict[str, Any]  # by name, without spaces and without rankingExpression(..) around it
    fields: Mapping[str, Any]
    where: str  # for errors


def read_results(source: Any) -> list[list[LoggedHit]]:
    """`source` is a file of one result or of JSON Lines, a parsed result, or a list of those."""
    if isinstance(source, str | os.PathLike):
        name, results = os.fsdecode(source), list(_documents_in(Path(source)))
    else:
        name, results = "", list(source) if isinstance(source, list | tuple) else [source]
    if name and not results:
        raise InputError(f"{name} has no result in it")
    places = [f"result {number} of {name}".removesuffix(" of ") for number in range(1, len(results) + 1)]
    return list(map(_hits, results, places if len(results) > 1 else [name or "the result"]))


def read_queries(path: Path) -> list[dict[str, Any]]:
    if not (queries := list(_documents_in(path))) or not all(isinstance(each, dict) for each in queries):
        raise InputError(f"{path} must hold a JSON object of the query's features, or one for each result")
    return queries


@lru_cache(1 << 14)  # every hit has the same names
def feature_key(name: str) -> str | None:
    """None if no expression could read it."""
    try:
        name = canonical_feature(name)
    except ModelError:
        return None
    return found[1] if (found := re.fullmatch(r"rankingExpression\(([\w@$]+)\)", name)) else name


def _documents_in(path: Path) -> Iterator[Any]:
    """They follow one another, on lines or in a list."""
    try:
        contents = path.read_bytes()
        text, decoder, end = contents.decode(json.detect_encoding(contents)), json.JSONDecoder(), 0
        while (space := _SPACE.match(text, end)) and space.end() < len(text):
            document, end = decoder.raw_decode(text, space.end())
            yield from document if isinstance(document, list) else [document]
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(str(unreadable(f"{path} as JSON", error))) from None


def _hits(result: Any, where: str) -> list[LoggedHit]:
    root = result.get("root") if isinstance(result, Mapping) else None
    if not isinstance(root, Mapping) or not isinstance(children := root.get("children") or [], list):
        raise InputError(
            f'{where} is not a result from Vespa: an object whose "root" has a list of "children"'
        )
    if root.get("errors") and not children:
        raise InputError(f"{where} has no hits, but an error from Vespa: {str(root['errors'])[:200]}")
    hits: list[LoggedHit] = []
    for child in children:
        if not (isinstance(child, Mapping) and str(child.get("id")).startswith("group:")):
            hits.append(_hit(child, len(hits) + 1, where))
    return hits


def _hit(child: Any, place: int, result: str) -> LoggedHit:
    if not isinstance(child, Mapping) or not isinstance(fields := child.get("fields") or {}, Mapping):
        raise InputError(f'hit {place} of {result} is not an object with "fields"')
    id = str(child.get("id") or fields.get("documentid") or place)
    where, features = f"hit {place} ({id}) of {result}", {}
    for key in _FEATURE_LISTS:
        if not isinstance(logged := fields.get(key) or {}, Mapping):
            raise InputError(f'"{key}" of {where} is not an object')
        features.update({known: value for name, value in logged.items() if (known := feature_key(name))})
    try:
        relevance = math.nan if child.get("relevance") is None else float(child["relevance"])
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"the relevance of {where} is {child['relevance']!r}, not a number") from None
    return LoggedHit(id, relevance, features, fields, where)
