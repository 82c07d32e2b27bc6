"""The types of those of Vespa's own features that are tensors. All its others are scalars."""

from __future__ import annotations

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.language.parser import parse_text
from graphkiln.frontends.vespa.language.printer import feature_name
from graphkiln.frontends.vespa.language.syntax import Call
from graphkiln.frontends.vespa.language.types import Type, cell_named
from graphkiln.frontends.vespa.profiles.profile import Profile

_FROM_COLLECTIONS = ("tensorFromLabels", "tensorFromWeightedSet")
_FORMS = {
    "bm25_for_labels": "FIELD",
    "closest": "TENSOR_FIELD[, LABEL]",
    "elementwise": "FEATURE, DIMENSION[, CELL_TYPE]",
    "queryTermDocumentFrequency": "FIELD",
    "tensorFromLabelsWithOffset": "attribute(FIELD), DIMENSION, DIMENSION",
    "tensorFromStructs": "attribute(FIELD), KEY.., VALUE, CELL_TYPE",
    **dict.fromkeys(_FROM_COLLECTIONS, "attribute(FIELD) or query(NAME)[, DIMENSION]"),
}


def tensor_feature_type(feature: str, profile: Profile) -> Type | None:
    name, arguments = _parts(feature)
    if name not in _FORMS:
        return None
    match name, arguments:
        case "bm25_for_labels", [_]:
            return _sparse("float", "label")
        case "queryTermDocumentFrequency", [_]:
            return _sparse("float", "term")
        case "closest", [field] | [field, _]:
            declared = profile.features.get(f"attribute({field})")
            if not (declared and (type := Type.parse(declared.type)).mapped):
                raise ModelError(f"{feature} needs attribute({field}) to be a tensor with a mapped dimension")
            return _sparse(type.cell, *type.mapped)
        case "elementwise", [_, dimension, *cell] if len(cell) < 2:
            return _sparse(cell[0] if cell else "double", dimension)
        case "tensorFromLabelsWithOffset", [_, labels, offsets]:
            return _sparse("float", labels, offsets)
        case "tensorFromStructs", [_, first, *keys, _, cell_type]:
            return _sparse(cell_type, first, *keys)
        case _, [source, *named] if collection_behind(feature) and len(named) < 2:
            return _sparse("double", named[0] if named else source.partition("(")[2][:-1])
    raise ModelError(f"expected {name}({_FORMS[name]}), not {feature}")


def collection_behind(feature: str) -> str | None:
    """The attribute or the query feature that `tensorFromLabels` or `tensorFromWeightedSet` reads."""
    name, arguments = _parts(feature)
    reads_one = name in _FROM_COLLECTIONS and arguments[0].startswith(("attribute(", "query("))
    return arguments[0] if reads_one else None


def _parts(feature: str) -> tuple[str, list[str]]:
    name, bracket, _ = feature.partition("(")
    if name in _FORMS and bracket and isinstance(node := parse_text(feature), Call) and node.arguments:
        return name, list(map(feature_name, node.arguments))
    return "", []


def _sparse(cell: str, *names: str) -> Type:
    return Type.parse(f"tensor<{cell_named(cell)}>({','.join(f'{name}{{}}' for name in names)})")
