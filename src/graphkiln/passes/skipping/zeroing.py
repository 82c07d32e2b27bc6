"""What `skip_padding=True` means, on every target: outputs are 0 at the positions that the mask hides."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import reduce

from graphkiln.errors import ModelError
from graphkiln.ir import Graph, Module, Node, TensorType, Value
from graphkiln.ops import Attention, Builder
from graphkiln.passes.pipeline import PORTABLE, run_stages
from graphkiln.passes.skipping.masks import LEAST_PENALTY, Dependence, Offsets, by_sequence
from graphkiln.passes.skipping.rows import Grid, Layout, from_front, operand_layouts


def with_zeroed_padding(module: Module) -> Module:
    graph = run_stages(module.graph, [PORTABLE["sweep-1"]])  # which recovers attention from its pieces
    dependence = Dependence(graph)
    masked = {node for node in graph.nodes if isinstance(node.op, Attention) and dependence.penalty(node)}
    if not masked:
        raise ModelError(
            "skip_padding needs an attention mask that comes from an input and hides positions of each "
            "sequence, and this model has none"
        )
    g = Builder()
    copies = g.inputs_like(graph)
    for node in graph.nodes:
        g.origin = node.origin
        copies.update(zip(node.outputs, g.copy(node, [copies[x] for x in node.inputs]), strict=True))

    def live(attention: Node) -> Value:
        operands = dependence.mask_operands(g, attention, copies.__getitem__)
        return by_sequence(g, Offsets.of(g, attention.op, operands).by_key > -LEAST_PENALTY, -1)

    def zeroed(output: Value) -> Value:
        before = [node for node in Graph((), graph.nodes, (output,)).pruned().nodes if node in masked]
        for grid in dict.fromkeys(map(Grid.of, reversed(before))):
            own = [node for node in before if Grid.of(node) == grid and node.output.shape[-2] == grid.length]
            if own and (layout := _padded_axes(output, grid)):
                flags = g.broadcast(reduce(operator.or_, dict.fromkeys(map(live, own))), grid)
                flags = g.reshape(flags, (*grid, *(1,) * (output.rank - len(layout.axes))))
                return g.where(from_front(g, flags, layout), copies[output], 0)
        return copies[output]

    return replace(module, graph=g.finish([zeroed(output) for output in graph.outputs]))


def _padded_axes(output: Value, grid: Grid) -> Layout | None:
    """A fixed length may equal another size by chance, so it counts only if it leads back to an attention."""
    layouts = list(grid.layouts_of(output)) if isinstance(output.type, TensorType) else []
    traced = [layout for layout in layouts if _comes_from_attention(output, layout, grid)]
    return next(iter(traced if traced or isinstance(grid.length, int) else layouts), None)


def _comes_from_attention(output: Value, layout: Layout, grid: Grid) -> bool:
    pending, seen = [(output, layout)], {output}
    while pending:
        value, layout = pending.pop()
        node = value.producer
        layouts = operand_layouts(node, layout, grid) if len(node.outputs) == 1 else None
        if layouts and isinstance(node.op, Attention):
            return True
        for x, at in zip(node.inputs, layouts or (), strict=False):
            if at and x not in seen and grid.fits(x, at):
                seen.add(x)
                pending.append((x, at))
    return False
