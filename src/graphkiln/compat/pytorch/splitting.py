"""Splits one of torch's graphs into the part that is compiled, and an ending that torch runs."""

from __future__ import annotations

import copy
import operator
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from graphkiln.frontends.pytorch.tracing import Axes, is_open


class Split(NamedTuple):
    body: GraphModule
    inputs: list[int]  # the positions of the arguments that the body needs
    ending: GraphModule  # from the body's results to the graph's


def split(module: GraphModule) -> Split:
    graph = copy.deepcopy(module.graph)
    arguments = graph.find_nodes(op="placeholder")
    _read_sizes_off_tensors(graph, arguments)
    ending = _cut_off_ending(graph)
    graph.eliminate_dead_code()
    inputs = [position for position, node in enumerate(arguments) if node.users]
    for unused in [node for node in arguments if not node.users]:
        graph.erase_node(unused)
    return Split(GraphModule(module, graph), inputs, GraphModule({}, ending))


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def open_axes(node: Node) -> Axes:
    shape = node.meta["val"].shape if is_tensor(node) else ()
    return {axis: str(size) for axis, size in enumerate(shape) if is_open(size)}


def _read_sizes_off_tensors(graph: Graph, arguments: list[Node]) -> None:
    """torch passes each open size as a further argument, which the compiler could not tell is the same."""
    places = {name: (node, axis) for node in reversed(arguments) for axis, name in open_axes(node).items()}
    for node in (x for x in arguments if not is_tensor(x)):
        if not is_open(value := node.meta["val"]):
            _replace_with_constant(node, int(value))
        elif place := places.get(str(value)):
            with graph.inserting_after(arguments[-1]):
                size = graph.call_function(torch.ops.aten.sym_size.int, place)
            node.replace_all_uses_with(size, propagate_meta=True)


def _replace_with_constant(node: Node, value: int) -> None:
    for user in list(node.users):
        user.args, user.kwargs = torch.fx.map_arg(
            (user.args, user.kwargs), lambda x: value if x is node else x
        )


def _cut_off_ending(graph: Graph) -> Graph:
    """It adds the constant results, and makes those that share memory, so that they still do."""
    output = graph.output_node()
    sharers = Counter(map(_owner, output.all_input_nodes))
    ending, needed = Graph(), []
    copies: dict[Node, Node] = {}

    def copied(node: Node) -> Any:
        if node not in copies:
            owner = _owner(node)
            if owner is not node and owner.op != "placeholder" and sharers[owner] > 1:
                copies[node] = ending.node_copy(node, copied)
            else:
                needed.append(node)
                copies[node] = ending.placeholder(node.name)
        return copies[node]

    ending.output(list(torch.fx.map_arg(output.args[0], copied)))
    output.args = (tuple(needed),)
    return ending


def _owner(node: Node) -> Node:
    """The node whose memory this one is a view of."""
    source = node.args[0] if node.target is operator.getitem else node
    return _owner(source.args[0]) if getattr(source.target, "is_view", False) else node
