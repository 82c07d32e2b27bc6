"""Names the dimensions of terms, and writes the terms out as functions and constants."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphkiln.frontends.vespa.language.types import Type
from graphkiln.ir import Array
from graphkiln.vespa.exporter import naming
from graphkiln.vespa.exporter.identifiers import Identifiers
from graphkiln.vespa.exporter.terms import Declaration, Dimension, Part, Term, Use, in_order

_LAMBDA_PARAMETERS = "a", "b"
_MAX_NESTING = 12  # Vespa's parsers recurse, and so does a reader


class Stored(NamedTuple):
    type: str
    values: Array  # with its axes in Vespa's order


@dataclass
class Script:
    """Each function comes after those that it reads."""

    functions: dict[str, str] = field(default_factory=dict)
    constants: dict[str, Stored] = field(default_factory=dict)


def write_script(
    outputs: Mapping[str, Term], prefix: str, reserved: Iterable[str]
) -> tuple[Script, dict[str, str]]:
    """The script, and the name of the function for each output. No function gets a `reserved` name."""
    terms = in_order(list(outputs.values()))
    writer = _Writer(naming.solve(terms), prefix, reserved)
    names = {term: writer.identifiers.new(name) for name, term in outputs.items()}
    uses = [use for term in terms for use in term.uses]
    readers = Counter(use.term for use in uses)
    peeked = {use.term for use in uses if use.mapping is None}
    for term in terms:
        writer.add(term, names.get(term), is_shared=readers[term] > 1 or term in peeked)
    return writer.script, {name: names[term] for name, term in outputs.items()}


def _name_list(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"({', '.join(names)})"


class _Text(NamedTuple):
    text: str
    nesting: int  # 0 for a name or a number


class _Writer:
    def __init__(self, names: Mapping[Dimension, str], prefix: str, reserved: Iterable[str]) -> None:
        self.names, self.prefix, self.script = names, prefix, Script()
        self.identifiers = Identifiers([*reserved, *names.values(), *_LAMBDA_PARAMETERS])
        self._texts: dict[Term, _Text] = {}
        self._copies: dict[tuple[Term, tuple[str, ...]], str] = {}

    def add(self, term: Term, name: str | None, *, is_shared: bool) -> None:
        """A term becomes a function if it has a name, is read twice or nests deeply."""
        pieces = [self._part(part) for part in term.parts]
        is_alias = len(pieces) == len(term.uses) == 1
        nesting = max((piece.nesting for piece in pieces), default=0)
        if not (is_alias or term.is_reference):
            nesting += 1
        written = _Text("".join(piece.text for piece in pieces), nesting)
        if name or term.stands_alone or (is_shared and nesting) or nesting > _MAX_NESTING:
            name = name or self.identifiers.new(term.label or "step", self.prefix)
            self.script.functions[name] = written.text
            written = _Text(name, 0)
        self._texts[term] = written

    def _part(self, part: Part) -> _Text:
        if isinstance(part, Use):
            return self._operand(part)
        if isinstance(part, Declaration):
            dimensions = sorted((self.names[each], each.size) for each in part.dimensions)
            return _Text(str(Type(part.cell, tuple(dimensions))), 0)
        return _Text(part if isinstance(part, str) else self.names[part], 0)

    def _operand(self, use: Use) -> _Text:
        term = use.term
        own = [self.names[each] for each in term.dimensions]
        wanted = own if use.mapping is None else [self.names[use.mapping[each]] for each in term.dimensions]
        if term.data is not None and term.dimensions:
            key = term, tuple(wanted)
            if key not in self._copies:
                self._copies[key] = self._constant(term, term.data.transpose(np.argsort(wanted)), wanted)
            return _Text(self._copies[key], 0)
        text, nesting = self._texts[term]
        if changes := sorted((old, new) for old, new in zip(own, wanted, strict=True) if old != new):
            old, new = map(_name_list, zip(*changes, strict=True))
            return _Text(f"rename({text}, {old}, {new})", nesting + 1)
        return _Text(text, nesting)

    def _constant(self, term: Term, values: Array, names: Iterable[str]) -> str:
        """JSON has no infinity or NaN, so a constant that holds one is stored as a quotient."""
        is_finite = np.isfinite(values)
        if not is_finite.all():
            numerator = np.nan_to_num(values, nan=0, posinf=1, neginf=-1)
            denominator = is_finite.astype(values.dtype)
            return f"({self._constant(term, numerator, names)} / {self._constant(term, denominator, names)})"
        name = self.identifiers.new(term.label or "constant", self.prefix)
        type = Type(term.cell, tuple(zip(sorted(names), values.shape, strict=True)))
        self.script.constants[name] = Stored(str(type), values)
        return f"constant({name})"
