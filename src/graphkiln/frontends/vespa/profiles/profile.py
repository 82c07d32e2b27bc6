"""What a rank profile defines. The parts stay as text until an output needs them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.language.parser import parse, parse_text
from graphkiln.frontends.vespa.language.printer import feature_name
from graphkiln.frontends.vespa.language.spans import Span
from graphkiln.frontends.vespa.language.syntax import Call, Expression
from graphkiln.frontends.vespa.profiles.paths import application_root, path_inside, read_span, schema_folder

PHASES = ("first-phase", "second-phase", "global-phase")
PHASE_FEATURES = {"firstPhase": "first-phase", "secondPhase": "second-phase"}


@dataclass(frozen=True, eq=False)
class Feature:
    """An input, an attribute or a constant."""

    name: str
    type: str = "double"
    value: Span | None = None  # a literal, or "file: ..."
    is_string: bool = False  # so text that is given for it is hashed, even if it looks like a number


@dataclass(frozen=True, eq=False)
class Function:
    """A function or a phase."""

    text: Span
    parameters: tuple[str, ...] = ()

    @cached_property
    def body(self) -> Expression:
        if (name := file_named(self.text)) is None:
            return parse(self.text)
        here, name = Path(self.text.name), name.removesuffix(".expression") + ".expression"
        with self.text.blamed():
            beside = path_inside(application_root(here), name, here.parent)
            in_schemas = path_inside(application_root(here), name, schema_folder(here))
            return parse(read_span(in_schemas if in_schemas.exists() else beside))


@dataclass(frozen=True, eq=False)
class OnnxModel:
    file: str
    inputs: dict[str, Span] = field(default_factory=dict)  # what each of the model's inputs reads
    outputs: dict[str, str] = field(default_factory=dict)  # the profile's names for its outputs


@dataclass
class Profile:
    root: Path | None = None  # the application's folder; a lone expression has none
    features: dict[str, Feature] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)
    phases: dict[str, Function] = field(default_factory=dict)
    models: dict[str, OnnxModel] = field(default_factory=dict)
    settings: dict[tuple[str, str], Span] = field(default_factory=dict)  # by phase, and name: "rerank-count"

    def update(self, other: Profile) -> None:
        self.features |= other.features
        self.functions |= other.functions
        self.phases |= other.phases
        self.models |= other.models
        self.settings |= other.settings

    def declare(self, types: Mapping[str, str]) -> None:
        """Add features by their types. They keep the caller's spelling as the names of inputs."""
        if not isinstance(types, Mapping):
            raise ModelError(f"`inputs` is a dict of types by feature, not a {types.__class__.__name__}")
        for name, type in types.items():
            if not isinstance(type, str):
                raise ModelError(f"the type of {name} is text such as 'tensor<float>(x[3])', not {type!r}")
            self.features[canonical_feature(name)] = Feature(name, type)

    def path(self, name: str) -> Path:
        if self.root is None:
            raise ModelError("only a rank profile can read files")
        return path_inside(self.root, name)


def canonical_feature(text: str) -> str:
    """The text that a feature is looked up by, however it was spelled."""
    node = parse_text(text, repr(text))
    if not isinstance(node, Call):
        raise ModelError(f"{text!r} is not the name of a feature, such as query(q) or attribute(price)")
    return feature_name(node)


def file_named(value: Span) -> str | None:
    """The name in `file: NAME`, or None for any other text."""
    keyword, colon, name = value.text.partition(":")
    return name.strip().strip("\"'") if colon and keyword.strip() == "file" else None
