"""Some outputs of a profile, from which modules are built."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.features import Features, optional_specs
from graphkiln.frontends.vespa.language.parser import parse_text
from graphkiln.frontends.vespa.language.steps import finish
from graphkiln.frontends.vespa.language.syntax import bare_name
from graphkiln.frontends.vespa.language.types import SCALAR, Type
from graphkiln.frontends.vespa.lowering import Lowering
from graphkiln.frontends.vespa.mapped.ports import mapped_output
from graphkiln.frontends.vespa.models import ModelReader
from graphkiln.frontends.vespa.named import Named, to_sorted
from graphkiln.frontends.vespa.profiles.profile import PHASES, Profile, canonical_feature
from graphkiln.frontends.vespa.scopes import Scope
from graphkiln.ir import Module, Value
from graphkiln.ops import Builder
from graphkiln.signature import Spec


@dataclass(frozen=True)
class Lowered:
    """A module, with what goes into it and comes out in Vespa's terms."""

    module: Module
    specs: dict[str, Spec]  # of the module's inputs, and of those that a variant would take
    input_types: dict[str, Type]
    output_types: dict[str, Type]
    collections: dict[str, str]  # the array or weighted set that an input is made from
    hashed: dict[int, str]  # the labels in the profile itself, by id
    tree_models: list[str]  # the features, such as lightgbm(..), that are computed unless a run gives them

    @property
    def needed(self) -> dict[str, Type]:
        """The features that the module reads."""
        return {name: type for name, type in self.input_types.items() if self.specs[name].required}


@dataclass(frozen=True)
class Outputs:
    profile: Profile
    texts: Mapping[str, str]  # each is a phase's name or an expression
    batch: Sequence[str]
    reader: ModelReader
    is_logged: bool = False  # then all features but the query's differ by document, and not just `batch`

    def lower(self, given: Collection[str] = (), *, takes_all: bool = True) -> Lowered:
        """Features in `given` are inputs though they have defaults, and if `takes_all`, though unread."""
        g = Builder()
        batch, given = list(map(canonical_feature, self.batch)), list(map(canonical_feature, given))
        features = Features(g, self.profile, batch, given, self.is_logged)
        lowering = Lowering(features, self.reader)
        tensors = {name: self._output(lowering, text) for name, text in self.texts.items()}
        for name in (*batch, *(given if takes_all else ())):
            if name in features.collections.values():
                continue
            if not (name in features.tensors or name in self.profile.features or name in given):
                raise ModelError(f"batch has {name}, which is not declared, and which no output reads")
            features.read(name)
        if constants := [name for name in batch if name.startswith("constant(") and self._is_fixed(name)]:
            raise ModelError(f"batch has {constants[0]}, which is a constant")
        results: dict[str, Value] = {}
        for name, x in tensors.items():
            if x.type.mapped:
                results |= mapped_output(g, name, x, features.documents)
            else:
                results[name] = g.cast(to_sorted(g, x, features.documents), x.type.dtype)
        module, optional = Module(g.finish(list(results.values())), tuple(results)), features.optional()
        optional |= dict.fromkeys(lowering.tree_models, SCALAR)
        specs = module.inputs
        for name, type in optional.items():
            specs |= optional_specs(name, type)
        types = features.inputs | optional, {name: x.type for name, x in tensors.items()}
        return Lowered(module, specs, *types, features.collections, features.hashed, [*lowering.tree_models])

    def _is_fixed(self, name: str) -> bool:
        return name in self.profile.features and self.profile.features[name].value is not None

    def _output(self, lowering: Lowering, text: str) -> Named:
        profile = self.profile
        if text in PHASES and text in profile.phases:
            return finish(lowering.phase(text))
        node = parse_text(text, f"output {text!r}" if profile.root else "")
        if profile.root and (text in PHASES or bare_name(node) not in (None, *profile.functions)):
            choices = ", ".join([*profile.phases, *profile.functions][:20]) or "none"
            raise ModelError(f"the profile has no phase or function {text!r}; it has {choices}")
        return finish(lowering.lower(node, Scope()))


def usual_outputs(profile: Profile) -> list[str]:
    """The phases, or where there are none the functions that take no arguments."""
    phases = [phase for phase in PHASES if phase in profile.phases]
    return phases or [name for name, function in profile.functions.items() if not function.parameters]
