"""How attention becomes kernels. One kernel has both methods, and the number of queries chooses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.ir import Dim, DType, Node, Value, dims
from graphkiln.ops import Attention
from graphkiln.ops.attention import fits_kernel
from graphkiln.ops.packing import PackedAttention
from graphkiln.schedule.expressions import Result
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.masks import hidden_scores, mask_formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import nominal, with_innermost
from graphkiln.targets.cpu.isa.microkernel import Microkernel
from graphkiln.targets.cpu.isa.microkernels.int16_pairs import pair_cost
from graphkiln.targets.cpu.kernels.attention.few_queries import (
    FEW_QUERIES,
    FewQueries,
    JoinAttention,
    part_count,
)
from graphkiln.targets.cpu.kernels.attention.int16_queries import Int16Queries, converted_operands
from graphkiln.targets.cpu.kernels.attention.many_queries import ManyQueries
from graphkiln.targets.cpu.kernels.attention.scores import PackedScores, Scores
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_PANELS_TO_REPAY_A_COPY = 3  # of queries, each of which reads all the values
_LEAST_INT16_FEATURES, _FEWEST_INT16_QUERIES = 64, 96  # below these, converting a key costs what it saves


@dataclass
class FlashAttention(CpuRoutine):
    """Operands: those of `Scores`, and perhaps keys and values in int16. A second result takes the parts."""

    zero_nan: bool

    def write(self, k: Writer, kernel: Kernel) -> Work:
        scores = Scores(k, kernel.operands[:5], self.zero_nan)
        is_few, sizes = _is_few(scores.query_count), (scores.query_count, scores.key_count)
        return _write(scores, kernel.results, kernel.operands[5:], is_few, *sizes)


@dataclass
class PackedFlashAttention(CpuRoutine):
    """Operands: those of `Scores`, and the spans of the sequences."""

    zero_nan: bool
    packs_queries: bool

    def write(self, k: Writer, kernel: Kernel) -> Work:
        *operands, spans = kernel.operands
        scores = PackedScores(k, operands, self.zero_nan, spans, self.packs_queries)
        results = [*map(scores.like_queries, kernel.results)]
        mean_length = scores.keys.shape[-2] // dims.maximum(spans.shape[0], 1)
        if self.packs_queries:
            return _write(scores, results, (), 0, mean_length, mean_length)
        return _write(scores, results, (), _is_few(scores.query_count), scores.query_count, mean_length)


def _write(
    scores: Scores,
    results: Sequence[Formula],
    converted: Sequence[Formula],
    is_few: Dim,
    usual_queries: Dim,
    usual_keys: Dim,
) -> Work:
    """The usual counts are those of a head, and only estimate the work."""
    k, (result, *parts) = scores.k, results
    queries, width = scores.query_count, scores.microkernel.width
    few = FewQueries(scores, result, parts[0] if parts else None)
    few_shape = [*few.groups, queries, few.part_count]
    many_shape = [*scores.batch, dims.ceil_div(queries, width)]
    for are_few in k.either(k.holds(is_few)):
        if are_few:
            for *group, query, part in k.units(few_shape):
                few.write(group, query, part)
        else:
            many = Int16Queries(scores, result, *converted) if converted else ManyQueries(scores, result)
            for *head, panel in k.units(many_shape):
                head = scores.enter(head)
                with k.if_(k.number(panel * width) < scores.query_stop):
                    many.write(head, panel * width)

    products = usual_keys * (scores.depth + scores.features)
    panel_cycles = products * dims.ceil_div(dims.minimum(usual_queries, width), scores.microkernel.lanes)
    units = is_few * dims.product(few_shape) + (1 - is_few) * dims.product(many_shape)
    cycles = is_few * (products // few.part_count) + (1 - is_few) * panel_cycles
    return Work(units, cycles, 2 * dims.product(scores.batch) * usual_queries * products)


def _is_few(queries: Dim) -> Dim:
    return dims.less(queries, FEW_QUERIES + 1)


@lowers(Attention)
def _lower_attention(s: Scheduler, node: Node) -> Formula | list[Formula]:
    tensors, output = node.inputs[:3], node.output
    if not fits_kernel(*tensors):
        return s.expand(node)
    stored = [s.contiguous(x, -1, output.dtype.wide) for x in tensors]
    scores, is_few = _scores(s, node, node.inputs[3:]), _is_few(output.shape[-2])
    if _suits_int16(s, node):
        stored += converted_operands(s, stored[1], stored[2], 1 - is_few)
    else:
        stored[2] = _dense_if_reread(s, stored[2], output.shape[-2])
    q, keys, values, *converted = (x.broadcast((*output.shape[:-2], *x.shape[-2:])) for x in stored)
    return _launch(s, node, FlashAttention(node.op.zero_nan), [q, keys, values, *scores, *converted], is_few)


@lowers(PackedAttention)
def _lower_packed_attention(s: Scheduler, node: Node) -> Formula:
    (spans, *tensors), op, output = node.inputs[:4], node.op, node.output
    q, keys, values = (s.contiguous(x, -1, output.dtype.wide) for x in tensors)
    values = _dense_if_reread(s, values, output.shape[-2])
    operands = [
        q.broadcast((*output.shape[:-2], *q.shape[-2:])),
        *(x.broadcast((1, *output.shape[1:-2], *x.shape[-2:])) for x in (keys, values)),
        *_scores(s, node, node.inputs[4:]),
        s.store(spans),
    ]
    is_few = 0 if op.packs_queries else _is_few(output.shape[-2])
    return _launch(s, node, PackedFlashAttention(op.zero_nan, op.packs_queries), operands, is_few)


def _dense_if_reread(s: Scheduler, values: Formula, queries: Dim) -> Formula:
    """Each panel of queries goes down the values' columns. Rows far apart would share few cache sets."""
    (keys, features), width = values.shape[-2:], Microkernel.on(s.target.machine, values.dtype).width
    is_many = dims.known_le(_PANELS_TO_REPAY_A_COPY * width, queries)
    may_be_many = queries == keys and not isinstance(keys, int)  # or else the copy is tiny
    return s.copy(values) if values.strides[-2] != features and (is_many or may_be_many) else values


def _scores(s: Scheduler, node: Node, operands: Sequence[Value]) -> list[Formula]:
    """The adjusted scores, and where they are hidden."""
    scores = node.op.adjust.inputs[0]
    masks = [mask_formula(s, x, -2) for x in operands]  # a vector's lanes are queries
    raw = Formula(scores.shape, Result(scores.dtype))
    (adjusted,) = s.add_graph(node.op.adjust, [raw, *masks], lazy=True, repeated=masks)
    return [adjusted, hidden_scores(adjusted)]


def _launch(s: Scheduler, node: Node, routine: CpuRoutine, operands: list[Formula], is_few: Dim) -> Formula:
    q, output, parts = operands[0], node.output, part_count(node.op.adjust.inputs[0].shape[-1])
    (*batch, queries, features), wide = output.shape, output.dtype.wide
    results = [s.result_for(output, with_innermost(q.order(), q.rank - 1))]
    if is_few != 0 and parts != 1:
        results.append(s.allocate(wide, (*batch, dims.minimum(queries, FEW_QUERIES), parts, features + 2)))
    s.launch(routine, operands, *results)
    for partial in results[1:]:
        s.launch(JoinAttention(node.op.zero_nan, is_few * dims.less(1, parts)), [partial], results[0])
    return results[0].cast(output.dtype)


def _suits_int16(s: Scheduler, node: Node) -> bool:
    q, _, values = node.inputs[:3]
    depth, features = nominal(q.shape[-1]), nominal(values.shape[-1])
    is_wide = min(depth, features) >= _LEAST_INT16_FEATURES and depth % 2 == 0
    is_long = not dims.known_le(q.shape[-2], _FEWEST_INT16_QUERIES)
    is_allowed = s.target.is_fast and q.dtype.wide is DType.FLOAT32
    return is_allowed and is_wide and is_long and pair_cost(s.target.machine) < 1
