"""Runs parts of a model, on the target and on a reference, to see whether they differ."""

from __future__ import annotations

from functools import cache

import numpy as np
import onnx

import graphkiln
from graphkiln.compilation.saved_recipe import SavedRecipe
from graphkiln.diagnostics.comparison import Tolerance
from graphkiln.diagnostics.peers import open_peer
from graphkiln.diagnostics.roundings import tipped_roundings
from graphkiln.diagnostics.surgery import Surgeon, reads_of
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.onnx import read_model
from graphkiln.frontends.onnx.loading import load_with_data
from graphkiln.runtime.inputs import conform
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Tensors
from graphkiln.runtime.saved import open_saved

Pinned = dict[str, list[int]] | None


def reference_outputs(
    engine: str,
    model: str | onnx.ModelProto,
    inputs: Tensors,
    shapes: Pinned = None,
    *,
    skip_padding: bool = False,
) -> Tensors:
    """What `ref` or a peer gives. Only `ref` takes a `.kiln` file, and compiles the source in it."""
    if engine != "ref":
        stored = model if isinstance(model, str) else model.SerializeToString()
        return open_peer(engine, stored, inputs, 1, plain=True)()
    if not (isinstance(model, str) and model.lower().endswith(".kiln")):
        return graphkiln.compile(model, "ref", shapes=shapes, skip_padding=skip_padding).run(inputs)
    recipe = SavedRecipe(open_saved(model), None, True)
    recipe.options = recipe.options._replace(target="ref")
    return recipe.compile().run(inputs)


class Trials:
    """A trial is a model of some `kept` nodes that ends at one `node`, and so is fused as the whole model is.

    Nodes go by the surgeon's numbers. What the kept nodes read from others is supplied by the reference.
    """

    def __init__(
        self, path: str, shapes: Pinned, options: Options, engine: str, inputs: Tensors, tolerance: Tolerance
    ) -> None:
        self._shapes, self.options, self.engine, self.tolerance = shapes, options, engine, tolerance
        self._inputs = conform(read_model(path, shapes).inputs, inputs)
        self._values = dict(self._inputs)  # and the right values of other tensors, as they are needed
        self.surgeon = surgeon = Surgeon(load_with_data(path))
        self._read = {name for node in surgeon.nodes for name in reads_of(node)} | surgeon.outputs
        self.is_wrong = cache(lambda node: self.differs(self.lineage(node), node))

    def differs(self, kept: set[int], node: int) -> bool:
        if (trial := self._cut_if_possible(kept, node)) is None:
            return False
        model, inputs = trial
        expected = self.reference(model, inputs)
        try:
            actual = self._ours(model, inputs)
        except GraphkilnError:
            return True
        if not self.tolerance.problems(actual, {name: expected[name] for name in actual}):
            return False
        return not tipped_roundings(
            Surgeon(model), inputs, actual, self._ours, self.reference, self.tolerance
        )

    def tipped_roundings(self, actual: Tensors) -> dict[str, str]:
        """Those that account for the whole model's outputs, if some do."""
        return tipped_roundings(
            self.surgeon, self._inputs, actual, self._ours, self.reference, self.tolerance
        )

    def _ours(self, model: onnx.ModelProto, inputs: Tensors) -> Tensors:
        return graphkiln.compile(model, shapes=self.pinned(inputs), **self.options._asdict()).run(inputs)

    def _cut_if_possible(self, kept: set[int], node: int) -> tuple[onnx.ModelProto, Tensors] | None:
        """A model can be cut only at tensors."""
        surgeon = self.surgeon
        severed = surgeon.severed(kept)
        if unknown := [name for name in severed if name not in self._values]:
            values = self.reference(*surgeon.cut(surgeon.ancestors(unknown), unknown, self._inputs))
            self._values |= {name: values[name] for name in unknown}
        are_tensors = all(isinstance(self._values[name], np.ndarray) for name in severed)
        return self.cut(kept, node) if are_tensors else None

    def cut(self, kept: set[int], node: int) -> tuple[onnx.ModelProto, Tensors]:
        return self.surgeon.cut(kept, self.results(node), self._values)

    def reference(self, model: onnx.ModelProto, inputs: Tensors) -> Tensors:
        return reference_outputs(self.engine, model, inputs)

    def results(self, node: int) -> list[str]:
        return [name for name in self.surgeon.nodes[node].output if name in self._read]

    def lineage(self, node: int) -> set[int]:
        """The node and all that it depends on."""
        return self.surgeon.ancestors(self.results(node))

    def pinned(self, inputs: Tensors) -> dict[str, list[int]]:
        return {name: shape for name, shape in (self._shapes or {}).items() if name in inputs}
