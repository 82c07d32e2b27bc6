"""How attention becomes kernels. One kernel has both methods, and the number of queries chooses."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import Dim, DType, Node, dims
from graphkiln.ops import Attention
from graphkiln.schedule.expressions import Result
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import nominal
from graphkiln.targets.cpu.isa.microkernels.int16_pairs import pair_cost
from graphkiln.targets.cpu.kernels.attention.few_queries import (
    FEW_QUERIES,
    FewQueries,
    JoinAttention,
    part_count,
)
from graphkiln.targets.cpu.kernels.attention.int16_queries import Int16Queries, converted_operands
from graphkiln.targets.cpu.kernels.attention.many_queries import ManyQueries
from graphkiln.targets.cpu.kernels.attention.masks import hidden_scores, mask_formula
from graphkiln.targets.cpu.kernels.attention.scores import Scores
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_MAX_FEATURES = 512  # the queries and sums of a panel then still fit the second cache easily
_LEAST_INT16_FEATURES, _FEWEST_INT16_QUERIES = 64, 96  # below these, converting a key costs what it saves


@dataclass
class FlashAttention(CpuRoutine):
    """Operands: those of `Scores`, and perhaps keys and values in int16. A second result takes parts."""

    zero_nan: bool

    def write(self, k: Writer, kernel: Kernel) -> Work:
        scores, converted = Scores(k, kernel.operands[:5], self.zero_nan), kernel.operands[5:]
        result, *parts = kernel.results
        queries, width, is_few = scores.query_count, scores.microkernel.width, _is_few(scores.query_count)
        few = FewQueries(scores, result, parts[0] if parts else None)
        few_shape, many_shape = (
            [*few.groups, queries, few.part_count],
            [*scores.batch, dims.ceil_div(queries, width)],
        )
        for are_few in k.either(k.holds(is_few)):
            if are_few:
                for *group, query, part in k.units(few_shape):
                    few.write(group, query, part)
            else:
                many = Int16Queries(scores, result, *converted) if converted else ManyQueries(scores, result)
                for *head, panel in k.units(many_shape):
                    many.write(head, panel * width)

        products = scores.key_count * (scores.depth + scores.features)
        panel_cycles = products * dims.ceil_div(dims.minimum(queries, width), scores.microkernel.lanes)
        units = is_few * dims.product(few_shape) + (1 - is_few) * dims.product(many_shape)
        cycles = is_few * (products // few.part_count) + (1 - is_few) * panel_cycles
        return Work(units, cycles, 2 * dims.product(scores.batch) * queries * products)


def _is_few(queries: Dim) -> Dim:
    return dims.less(queries, FEW_QUERIES + 1)


@lowers(Attention)
def _lower_attention(s: Scheduler, node: Node) -> Formula | list[Formula]:
    tensors, operands, output = node.inputs[:3], node.inputs[3:], node.output
    if not all(isinstance(size := x.shape[-1], int) and 0 < size <= _MAX_FEATURES for x in tensors):
        return s.expand(node)
    (*batch, queries, features), wide, scores = output.shape, output.dtype.wide, node.op.adjust.inputs[0]
    stored = [s.contiguous(x, -1, wide) for x in tensors]
    masks = [mask_formula(s, x) for x in operands]
    (adjusted,) = s.add_graph(node.op.adjust, [Formula(scores.shape, Result(wide)), *masks], lazy=True)
    is_few, parts = _is_few(queries), part_count(scores.shape[-1])
    if _suits_int16(s, node):
        stored += converted_operands(s, stored[1], stored[2], 1 - is_few)
    q, keys, values, *converted = (x.broadcast((*batch, *x.shape[-2:])) for x in stored)
    results = [s.result_for(output, [*(axis for axis in q.order() if axis != q.rank - 1), q.rank - 1])]
    if is_few != 0 and parts != 1:
        results.append(s.allocate(wide, (*batch, dims.minimum(queries, FEW_QUERIES), parts, features + 2)))
    s.launch(
        FlashAttention(node.op.zero_nan),
        [q, keys, values, adjusted, hidden_scores(adjusted), *converted],
        *results,
    )
    for partial in results[1:]:
        s.launch(JoinAttention(node.op.zero_nan, is_few * dims.less(1, parts)), [partial], results[0])
    return results[0].cast(output.dtype)


def _suits_int16(s: Scheduler, node: Node) -> bool:
    q, _, values = node.inputs[:3]
    depth, features = nominal(q.shape[-1]), nominal(values.shape[-1])
    is_large = min(depth, features) >= _LEAST_INT16_FEATURES and not dims.known_le(
        q.shape[-2], _FEWEST_INT16_QUERIES
    )
    is_allowed = s.target.is_fast and q.dtype.wide is DType.FLOAT32
    return is_allowed and is_large and depth % 2 == 0 and pair_cost(s.target.machine) < 1
