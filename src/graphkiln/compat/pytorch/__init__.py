"""The backend of `torch.compile(model, backend="graphkiln")`, which torch finds by its entry point.

    graphs.py         runs one of torch's graphs, with a program for each set of weights
    splitting.py      the part of a graph that is compiled
    fused_layers.py   takes apart the operators of torch's own transformer layers
    seals.py          tells whether a weight has changed

torch first makes each graph a pure function: it carries out writes to inputs itself, and restores views.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils import _pytree as pytree

from graphkiln.compat.pytorch.fused_layers import DECOMPOSITIONS
from graphkiln.compat.pytorch.graphs import compile_graph, warn_of_eager
from graphkiln.errors import GraphkilnError
from graphkiln.runtime.options import Options

_OPTIONS = ("threads", "cpu", "winograd", "precision")
_NEEDS_GRADIENTS = "it needs gradients; call it under torch.no_grad() for inference"


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,  # its values all tune the default backend
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    if unknown := [name for name in options or () if name not in _OPTIONS]:
        raise GraphkilnError(f"unknown option {unknown[0]!r}; choose from {', '.join(_OPTIONS)}")
    chosen = Options(**{"threads": torch.get_num_threads(), **(options or {})}).checked()
    results = pytree.tree_leaves(
        [x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes]
    )
    if torch.is_grad_enabled() and any(getattr(result, "requires_grad", False) for result in results):
        warn_of_eager(_NEEDS_GRADIENTS)
        return module.forward
    compiler = aot_autograd(
        fw_compiler=_eagerly, inference_compiler=partial(compile_graph, chosen), decompositions=DECOMPOSITIONS
    )
    try:
        return compiler(module, example_inputs)
    except RestartAnalysis:  # torch's own signal to trace again
        raise
    except Exception as error:  # eager torch can run more than torch can make pure
        summary = str(error).strip().partition("\n")[0]
        warn_of_eager(f"torch cannot make it a pure function: {summary}")
        return module.forward


def _eagerly(module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """For the rarer ways to need gradients, such as by writing to an input."""
    warn_of_eager(_NEEDS_GRADIENTS)
    return make_boxed_func(module.forward)
