"""Runs one pure graph of torch's operators. Its weights are among its arguments, and may change."""

from __future__ import annotations

import functools
import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils import _pytree as pytree

from graphkiln.compat.pytorch.seals import Seal, Sealed, current_seals, seal_of
from graphkiln.compat.pytorch.splitting import is_tensor, open_axes, split
from graphkiln.compilation.converting import converted
from graphkiln.compilation.torch_models import compile_with_weights
from graphkiln.errors import GraphkilnError, InputError
from graphkiln.frontends.pytorch.tracing import Traced, exporting
from graphkiln.frontends.pytorch.translating import description, translate
from graphkiln.runtime.device_tensors import as_torch
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program

MOST_CHANGES = 2  # a weight that changes more often becomes an input, so that compiling comes to an end

_Marks = tuple[tuple[int, Seal | None, int], ...]  # each weight's position, seal, and offset in that memory
_TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_compiling = threading.RLock()  # torch's tracing sets global state


@functools.cache
def warn_of_eager(reason: str) -> None:
    warnings.warn(f"graphkiln leaves a graph to eager torch: {reason}", stacklevel=1)


def compile_graph(options: Options, module: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    facts = torch._guards.TracingContext.get().fw_metadata
    weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
    if not any(is_tensor(x) and x.op == "call_function" for x in module.graph.nodes):
        return make_boxed_func(module.forward)  # there is nothing to compile
    return _Graph(module, weights, options)


class _Graph:
    """It is compiled at its first call, when torch has finished tracing and the weights are at hand."""

    _boxed_call = True  # the arguments come as one list

    def __init__(self, module: torch.fx.GraphModule, weights: set[int], options: Options) -> None:
        self._eager, self._options = module, options
        self._obstacle = _obstacle(module)
        if self._obstacle:
            return
        self._module, self._inputs, self._ending = split(module)
        self._results = [_result_maker(x.meta["val"]) for x in self._module.graph.output_node().args[0]]
        nodes = module.graph.find_nodes(op="placeholder")
        self._weights = [
            i for i in self._inputs if i in weights and is_tensor(nodes[i]) and not open_axes(nodes[i])
        ]
        self._translation, self._refusal = b"", ""
        self._programs: dict[_Marks, tuple[Program, list[int]]] = {}
        self._changes: Counter[int] = Counter()

    def __call__(self, args: list[Any]) -> Any:
        if self._obstacle is None:
            try:
                return self._run(args)
            except InputError as error:
                results = self._eager(*args)  # a bad input gets torch's own error
                self._refusal = self._refusal or str(error)
                warn_of_eager(f"its code does not take some inputs: {self._refusal}")
                return results
            except GraphkilnError as error:
                self._obstacle = str(error)
        warn_of_eager(self._obstacle)
        return self._eager(*args)

    def _run(self, args: list[Any]) -> list[Any]:
        program, fed = self._programs.get(self._marks(args)) or self._new_program(args)
        arrays = program.run({f"input_{i}": _array(args[i]) for i in fed}).values()
        return self._ending.forward(*[make(x) for make, x in zip(self._results, arrays, strict=True)])

    def _marks(self, args: list[Any]) -> _Marks:
        return tuple([(i, seal_of(args[i]), args[i].storage_offset()) for i in self._weights])

    def _new_program(self, args: list[Any]) -> tuple[Program, list[int]]:
        with _compiling:
            self._forget_changed_weights()
            marks = self._marks(args)
            if marks in self._programs:
                return self._programs[marks]
            self._translation = self._translation or self._translate(args)
            fixed = {
                i: Sealed(seal, offset, tuple(args[i].shape), args[i].stride(), args[i].element_size())
                for i, seal, offset in marks
                if seal
            }
            logging.getLogger("graphkiln").info(
                "compiling a graph with %d of its %d weights fixed", len(fixed), len(self._weights)
            )
            program = compile_with_weights(
                self._translation,
                {f"input_{i}": weight.digest for i, weight in fixed.items()},
                lambda: {weight.digest: weight.contents() for weight in fixed.values()},
                None,
                self._options,
            )
            self._programs[marks] = made = program, [i for i in self._inputs if i not in fixed]
            return made

    def _forget_changed_weights(self) -> None:
        """The other programs stay, since all the modules of one class share a graph."""
        intact = current_seals() | {None}
        for marks in list(self._programs):
            if changed := [i for i, seal, _ in marks if seal not in intact]:
                self._changes.update(changed)
                del self._programs[marks]
        if restless := {i for i in self._weights if self._changes[i] > MOST_CHANGES}:
            self._weights = [i for i in self._weights if i not in restless]
            self._programs.clear()

    def _translate(self, args: list[Any]) -> bytes:
        nodes = self._module.graph.find_nodes(op="placeholder")
        inputs = {f"input_{i}": open_axes(node) for i, node in zip(self._inputs, nodes, strict=True)}

        def convert() -> bytes:
            dynamic = [
                dict.fromkeys(open_axes(node), Dim.AUTO) if is_tensor(node) else Dim.DYNAMIC for node in nodes
            ]
            with exporting("torch cannot export it"):
                examples = pytree.tree_map_only(torch.Tensor, _blank, tuple(args[i] for i in self._inputs))
                program = torch.export.export(self._module, examples, dynamic_shapes=tuple(dynamic))
            return translate(Traced(program, inputs, [f"output_{i}" for i in range(len(self._results))]))

        constants = dict(self._module.named_buffers())
        for part in self._module.modules():  # or its literals would be translated as weights
            part._non_persistent_buffers_set.update(part._buffers)
        graph = description(self._module, constants)
        return bytes(converted("pytorch", graph and [graph, inputs], convert))


def _obstacle(module: torch.fx.GraphModule) -> str | None:
    for node in (x for part in module.modules() if hasattr(part, "graph") for x in part.graph.nodes):
        # Attention with dropout would have been taken apart.
        is_attention = "scaled_dot_product" in str(node.target)
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not is_attention:
            return f"it draws torch's random numbers, in {node.target}; is the module in eval mode?"
        traced = node.meta.get("val")
        if node.op == "placeholder" and not isinstance(traced, torch.Tensor | torch.SymInt | int):
            return f"it takes a {type(traced).__name__}"
        for value in pytree.tree_leaves(traced):
            if not isinstance(value, torch.Tensor):
                continue
            if not value.is_cpu or value.layout != torch.strided:
                return (
                    f"it has a tensor that is not dense and on the CPU, but {value.layout} on {value.device}"
                )
            is_passed = node.op == "placeholder" or module.graph.output_node() in node.users
            if is_passed and str(value.dtype).removeprefix("torch.") not in _TYPES.split():
                return f"it takes or gives a tensor of {value.dtype}"
    return None


def _result_maker(traced: Any) -> Callable[[Any], Any]:
    if not isinstance(traced, torch.Tensor):
        return np.ndarray.item
    return functools.partial(_tensor, dtype=traced.dtype, order=_memory_order(traced))


def _memory_order(value: torch.Tensor) -> list[int] | None:
    """Its axes, outermost first. None for the usual order."""
    strides = [optimization_hint(x) for x in value.stride()]
    order = sorted(range(value.ndim), key=lambda axis: -strides[axis])
    moving = [axis for axis in order if strides[axis] and optimization_hint(value.shape[axis]) != 1]
    return None if moving == sorted(moving) else order


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _array(value: Any) -> Any:
    """Through DLPack, since `numpy()` would forbid the caller ever to resize the tensor."""
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    value = value.detach().resolve_neg()
    if value.dtype == torch.bfloat16:
        return np.from_dlpack(value.view(torch.int16)).view(ml_dtypes.bfloat16)
    return np.from_dlpack(value)


def _tensor(array: Any, dtype: torch.dtype, order: list[int] | None) -> torch.Tensor:
    """Laid out as eager torch would have it, which the code that follows was traced for."""
    tensor = as_torch(array, dtype).detach()  # autograd has rules for views
    return tensor if order is None else torch.empty_permuted(tensor.shape, order, dtype=dtype).copy_(tensor)
