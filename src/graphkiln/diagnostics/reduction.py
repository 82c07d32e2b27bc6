"""Shrinks a model around a wrong node, and writes it out with test data that shows the difference."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from graphkiln.diagnostics import datasets
from graphkiln.diagnostics.surgery import declaration
from graphkiln.diagnostics.trials import Trials
from graphkiln.errors import GraphkilnError
from graphkiln.runtime.saved import replacing

_MOST_NODES_TRIED_SINGLY = 64  # each try is a compilation


def write_reduced(trials: Trials, node: int, folder: Path) -> int:
    """Gives the number of nodes that are left."""
    model, inputs = trials.cut(_fewest_that_differ(trials, node), node)
    expected = trials.reference(model, inputs)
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
    return len(model.graph.node)


def _fewest_that_differ(trials: Trials, node: int) -> set[int]:
    """Take in more and more of the nodes before it until the difference shows; then drop the needless."""
    surgeon, kept, lineage = trials.surgeon, {node}, trials.lineage(node)
    nearest_first = sorted(lineage & surgeon.variable | kept, reverse=True)
    while kept != lineage and not trials.differs(kept, node):
        kept = set(nearest_first[: 2 * len(kept)]) if len(kept) < len(nearest_first) else lineage
    if len(kept) > _MOST_NODES_TRIED_SINGLY:
        return kept
    for other in sorted(kept - {node}):
        fewer = surgeon.ancestors(trials.results(node), kept - {other})
        if other in kept and trials.differs(fewer, node):
            kept = fewer
    return kept
