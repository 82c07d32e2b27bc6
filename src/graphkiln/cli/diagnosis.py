"""Traces a wrong answer to a node and to a rewrite, and shrinks the model around it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import graphkiln
from graphkiln.cli import datasets
from graphkiln.cli.comparison import Tolerance
from graphkiln.cli.peers import open_peer
from graphkiln.cli.subject import Subject
from graphkiln.cli.surgery import Surgeon, declaration, label_of, reads_of
from graphkiln.compilation.saved_recipe import SavedRecipe
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.onnx import read_model
from graphkiln.passes import RewriteLog
from graphkiln.runtime.inputs import conform
from graphkiln.runtime.program import Tensors
from graphkiln.runtime.saved import open_saved, replacing
from graphkiln.schedule.interpreted import Interpreted
from graphkiln.targets import target_named

_MOST_NODES_TRIED_SINGLY = 64


def reference_outputs(engine: str, subject: Subject, inputs: Tensors) -> Tensors:
    if engine != "ref":
        return open_peer(engine, subject.onnx_path, inputs, 1, plain=True)()
    if not subject.is_saved:
        return replace(subject, target="ref").compile().run(inputs)
    recipe = SavedRecipe(open_saved(subject.path), None, True)
    recipe.options = recipe.options._replace(target="ref")
    return recipe.compile().run(inputs)


class Diagnosis:
    """Each trial is a model cut off after one node, so that what comes before it is fused as usual."""

    def __init__(self, subject: Subject, engine: str, inputs: Tensors, tolerance: Tolerance) -> None:
        self._subject, self._engine, self._tolerance = subject, engine, tolerance
        self._inputs = conform(read_model(subject.path, subject.shapes).inputs, inputs)
        self._values = dict(self._inputs)  # and the right values of other tensors, as they are needed
        self._surgeon = surgeon = Surgeon(subject.path)
        self._read = {name for node in surgeon.nodes for name in reads_of(node)} | surgeon.outputs
        self._is_wrong = cache(lambda node: self._differs(self._lineage(node), node))

    def findings(self, output: str, *, bisect: bool, reduce: Path | None) -> Iterator[tuple[str, Any, str]]:
        """Each finding's name, its value, and a sentence that says it."""
        node = self._surgeon.producers.get(output)
        if node is None or not self._is_wrong(node):
            agreement = f"Computed alone, {output!r} agrees with {self._engine}"
            yield "node", None, f"{agreement}, so no node is named. Try another --against."
            return
        node = self._first_wrong(node)
        label = label_of(self._surgeon.nodes[node])
        yield "node", label, f"The first node that diverges is {label}."
        if bisect:
            yield "rewrite", *self._faulty_rewrite(node)
        if reduce:
            kept = self._fewest_that_differ(node)
            self._write_trial(kept, node, reduce)
            sentence = f"Wrote {reduce / 'model.onnx'}, of {len(kept)} node(s), and its test data."
            yield "reduced", str(reduce), sentence

    def _first_wrong(self, node: int) -> int:
        """A wrong node whose inputs are all right."""
        surgeon = self._surgeon
        while True:
            suspects = (self._lineage(node) & surgeon.variable) - {node}
            while suspects:
                middle = sorted(suspects)[len(suspects) // 2]
                if self._is_wrong(middle):
                    node, suspects = middle, suspects & self._lineage(middle) - {middle}
                else:
                    suspects -= self._lineage(middle)
            # A right node, such as a Shape, can hide a wrong one before it.
            if (parent := next(filter(self._is_wrong, sorted(surgeon.parents(node))), None)) is None:
                return node
            node = parent

    def _faulty_rewrite(self, node: int) -> tuple[dict[str, Any] | None, str]:
        """The rewritten graph is interpreted, which leaves code generation out of it."""
        model, inputs = self._trial(self._lineage(node), node)
        module = read_model(model, self._pinned(inputs)).lower(inputs)
        expected, pipeline = self._reference(model, inputs), target_named(self._subject.target).PIPELINE

        def differs(log: RewriteLog) -> bool:
            rewritten = Interpreted(replace(module, graph=pipeline.prepare(module.graph, log)), ())
            try:
                return bool(self._tolerance.problems(rewritten.run(inputs), expected))
            except GraphkilnError:
                return True

        whole = RewriteLog()
        if not differs(whole):
            return None, "No rewrite is at fault: the difference comes from code generation or rounding."
        fired = whole.fired
        count = bisect_left(range(len(fired)), True, key=lambda limit: differs(RewriteLog(limit)))
        if count == 0:
            return None, "No rewrite is at fault: the difference is there as soon as the model is imported."
        rule, origin = fired[count - 1]
        nodes = ", ".join(origin) or "no node"
        sentence = f"Rewrite {count} of {len(fired)} is at fault: {rule}, on {nodes}."
        return {"number": count, "rule": rule, "nodes": origin}, sentence

    def _fewest_that_differ(self, node: int) -> set[int]:
        """Take in more and more of the nodes before it until the difference shows; then drop the needless."""
        surgeon, kept, lineage = self._surgeon, {node}, self._lineage(node)
        nearest_first = sorted(lineage & surgeon.variable | kept, reverse=True)
        while kept != lineage and not self._differs(kept, node):
            kept = set(nearest_first[: 2 * len(kept)]) if len(kept) < len(nearest_first) else lineage
        if len(kept) > _MOST_NODES_TRIED_SINGLY:
            return kept
        for other in sorted(kept - {node}):
            fewer = surgeon.ancestors(self._results(node), kept - {other})
            if other in kept and self._differs(fewer, node):
                kept = fewer
        return kept

    def _write_trial(self, kept: set[int], node: int, folder: Path) -> None:
        model, inputs = self._trial(kept, node)
        expected = self._reference(model, inputs)
        expected = {output.name: expected[output.name] for output in model.graph.output}
        if not all(isinstance(value, np.ndarray) for value in (*inputs.values(), *expected.values())):
            raise GraphkilnError("--reduce writes only tensors, and this model needs other values")
        for output in model.graph.output:
            output.CopyFrom(declaration(output.name, expected[output.name]))
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / "model.onnx") as file:  # so that it changes only if its data can
            onnx.save(model, file, "protobuf")
            file.flush()
            datasets.write(folder / "test_data_set_0", inputs, expected)

    def _differs(self, kept: set[int], node: int) -> bool:
        if (trial := self._trial_if_possible(kept, node)) is None:
            return False
        model, inputs = trial
        expected, options = self._reference(model, inputs), self._subject.options._asdict()
        try:
            actual = graphkiln.compile(model, shapes=self._pinned(inputs), **options).run(inputs)
        except GraphkilnError:
            return True
        return bool(self._tolerance.problems(actual, {name: expected[name] for name in actual}))

    def _trial_if_possible(self, kept: set[int], node: int) -> tuple[onnx.ModelProto, Tensors] | None:
        """A model can be cut only at tensors."""
        surgeon = self._surgeon
        severed = surgeon.severed(kept)
        if unknown := [name for name in severed if name not in self._values]:
            values = self._reference(*surgeon.cut(surgeon.ancestors(unknown), unknown, self._inputs))
            self._values |= {name: values[name] for name in unknown}
        are_tensors = all(isinstance(self._values[name], np.ndarray) for name in severed)
        return self._trial(kept, node) if are_tensors else None

    def _trial(self, kept: set[int], node: int) -> tuple[onnx.ModelProto, Tensors]:
        return self._surgeon.cut(kept, self._results(node), self._values)

    def _reference(self, model: onnx.ModelProto, inputs: Tensors) -> Tensors:
        if self._engine == "ref":
            return graphkiln.compile(model, "ref").run(inputs)
        return open_peer(self._engine, model.SerializeToString(), inputs, 1, plain=True)()

    def _results(self, node: int) -> list[str]:
        return [name for name in self._surgeon.nodes[node].output if name in self._read]

    def _lineage(self, node: int) -> set[int]:
        return self._surgeon.ancestors(self._results(node))

    def _pinned(self, inputs: Tensors) -> dict[str, list[int]]:
        return {name: shape for name, shape in (self._subject.shapes or {}).items() if name in inputs}
