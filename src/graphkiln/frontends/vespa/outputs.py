"""Some outputs of a profile, from which modules are built."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.features import Features, optional_spec
from graphkiln.frontends.vespa.language.parser import parse_text
from graphkiln.frontends.vespa.language.steps import finish
from graphkiln.frontends.vespa.language.syntax import bare_name
from graphkiln.frontends.vespa.language.types import Type
from graphkiln.frontends.vespa.lowering import Lowering
from graphkiln.frontends.vespa.models import ModelReader
from graphkiln.frontends.vespa.named import Named, to_sorted
from graphkiln.frontends.vespa.profiles.profile import PHASES, Profile, canonical_feature
from graphkiln.frontends.vespa.scopes import Scope
from graphkiln.ir import Module
from graphkiln.ops import Builder
from graphkiln.signature import Spec


@dataclass(frozen=True)
class Lowered:
    """A module, with Vespa's types for what goes in and comes out."""

    module: Module
    specs: dict[str, Spec]  # of the module's inputs, and of those that a variant would take
    input_types: dict[str, Type]
    output_types: dict[str, Type]


@dataclass(frozen=True)
class Outputs:
    profile: Profile
    texts: Mapping[str, str]  # each is a phase's name or an expression
    batch: Sequence[str]
    reader: ModelReader

    def lower(self, given: Collection[str] = ()) -> Lowered:
        """The inputs in `given` are taken even if they have defaults, or no output needs them."""
        g = Builder()
        batch, given = list(map(canonical_feature, self.batch)), list(map(canonical_feature, given))
        features = Features(g, self.profile, batch, given)
        lowering = Lowering(features, self.reader)
        tensors = {name: self._output(lowering, text) for name, text in self.texts.items()}
        for name in (*batch, *given):
            if name not in features.tensors and name not in self.profile.features:
                raise ModelError(f"batch has {name}, which is not declared, and which no output reads")
            features.read(name)
        if constants := [name for name in batch if not features.tensors[name].axes]:
            raise ModelError(f"batch has {constants[0]}, which is a constant")
        results = [g.cast(to_sorted(g, x, features.documents), x.type.dtype) for x in tensors.values()]
        module, optional = Module(g.finish(results), tuple(tensors)), features.optional()
        specs = module.inputs | {name: optional_spec(type) for name, type in optional.items()}
        output_types = {name: x.type for name, x in tensors.items()}
        return Lowered(module, specs, features.inputs | optional, output_types)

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
