"""Compiles a decoder for what generation needs: one sequence, its state, and the logits of its last token."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphkiln.compilation.caching import cache_slot, compile_cached
from graphkiln.compilation.onnx_recipe import OnnxRecipe
from graphkiln.compilation.recipe import Recipe
from graphkiln.errors import ModelError
from graphkiln.generation import names
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program, Tensors

if TYPE_CHECKING:
    from graphkiln.frontends.onnx import OnnxSource
    from graphkiln.ir import Module, Node


def compile_decoder(path: Path, options: Options, *, is_first: bool) -> Program:
    """A merged model is compiled for its first step or for later ones, and the other branch is dropped."""
    slot = cache_slot(path, None, options, purpose=f"decoder, first: {is_first}")
    model = OnnxRecipe(path, None, options)
    program = compile_cached(_DecoderRecipe(model, path, is_first), slot)
    model.detach(slot.data_files if slot else {})
    return program


class _DecoderRecipe(Recipe):
    def __init__(self, model: OnnxRecipe, path: Path, is_first: bool) -> None:
        self.options, self._model, self._path, self._is_first = model.options, model, path, is_first

    def read(self) -> _DecoderSource:
        return _DecoderSource(self._model.read(), self._path, self._is_first)


class _DecoderSource:
    def __init__(self, source: OnnxSource, path: Path, is_first: bool) -> None:
        tokens, logits = names.tokens_input(source.inputs), names.logits_output(source.outputs)
        if not tokens or not logits or len(source.inputs[tokens].shape or (1, 1)) != 2:
            lack = (
                "no output 'logits'" if tokens and not logits else "no input 'input_ids' of [batch, tokens]"
            )
            raise ModelError(f"{path} is not a decoder: it has {lack}")
        paired = names.feedback_between(source.inputs, source.outputs).values()
        state = [name for name in source.outputs if name in paired or names.is_state(name)]
        if not state:
            raise ModelError(
                f"{path} is not a decoder with a cache: it has no outputs such as 'present.0.key'"
            )
        if isinstance(batch := (source.inputs[tokens].shape or [1])[0], int) and batch != 1:
            raise ModelError(f"{path} is fixed to a batch of {batch}, and generation runs one sequence")
        source.specialise({tokens: (1, None)}, _branch_inputs(source, is_first))
        self._source, self._logits, self._state = source, logits, state
        self.inputs, self.outputs = source.inputs, source.outputs
        self.files, self.cacheable = source.files, source.cacheable

    def lower(self, example: Mapping[str, object] | None = None) -> Module:
        """Rewrites then move the slice of the logits back through the last layer."""
        from graphkiln.ir import Graph, Module
        from graphkiln.ops import Builder
        from graphkiln.ops.pruning import without_unused_results

        module, g = self._source.lower(example), Builder()
        graph = module.graph
        inputs = [g.input(value.type, value.name) for value in graph.inputs]
        unbound = Graph(graph.inputs, graph.nodes, graph.outputs)
        results = dict(zip(module.output_names, g.inline(unbound, inputs), strict=True))
        logits = results[self._logits]
        outputs = {self._logits: logits[:, -1] if logits.rank == 3 else logits}
        outputs |= {name: results[name] for name in self._state if 0 not in results[name].shape}
        if choices := [node.inputs[0] for node in g.scopes[0].nodes if _chooses_tables(node)]:
            outputs[names.TABLES] = g.stack(choices, 0)
        return Module(without_unused_results(g.finish(list(outputs.values()))), tuple(outputs))


def _chooses_tables(node: Node) -> bool:
    """LongRoPE changes its tables of angles at a certain length, which outdates the cache."""
    from graphkiln.ops import If

    tables = (*node.op.then.outputs, *node.op.otherwise.outputs) if isinstance(node.op, If) else ()
    return bool(tables) and all(x.data is not None and x.rank == 2 and x.dtype.is_float for x in tables)


def _branch_inputs(source: OnnxSource, is_first: bool) -> Tensors:
    """Those of a merged model that one branch settles: the switch, and a past that the first step ignores."""
    if names.BRANCH not in source.inputs:
        return {}
    fixed = {names.BRANCH: np.array([not is_first])}
    for name, spec in source.inputs.items():
        if is_first and names.is_state(name):
            fixed[name] = np.zeros([n if isinstance(n, int) else 0 for n in spec.shape or ()], spec.dtype)
    return fixed
