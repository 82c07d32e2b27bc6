"""Runs consecutive kernels on a band of rows at a time, so that what they pass on stays in cache.

Two kinds of chain are found: a depthwise convolution or a pool with the layers on either side of it, and a
run of small layers that treat each row alone. Bands may depend on the threads, since no row's result does.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from graphkiln.ir import Dim, Symbol, dims
from graphkiln.ops.shape_rules import with_item
from graphkiln.schedule.expressions import Buffer, Load, loads, map_loads
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.steps import Kernel, Map, Schedule, Spread, Step, Tasks, flattened
from graphkiln.schedule.strides import dense_strides, nominal
from graphkiln.targets.cpu.isa.machine import Machine
from graphkiln.targets.cpu.kernels.convolution.sliding import Sliding
from graphkiln.targets.cpu.kernels.matmul.product import Product
from graphkiln.targets.cpu.kernels.matmul.row_conversion import ConvertRows
from graphkiln.targets.cpu.kernels.rows.normalisation import RowNormalize, RowSoftmax
from graphkiln.targets.cpu.kernels.rows.reduction import Reduction
from graphkiln.targets.cpu.kernels.writer import THREADS

_MAX_CHAIN = 32  # kernels; each one that joins is checked against all the others
_BANDS_PER_THREAD = 4  # of a chain with no window, where small bands cost nothing


def chain(schedule: Schedule, machine: Machine) -> None:
    uses = Counter(buffer for step in flattened(schedule.steps) for buffer in (*step.reads, *step.writes))
    uses.update(schedule.outputs)
    chainer = _Chainer(uses, machine.l2_bytes // 2)
    schedule.steps[:] = chainer.join_rows(chainer.join_windows(schedule.steps))


@dataclasses.dataclass
class _Chainer:
    uses: Mapping[Buffer, int]
    budget: int  # in bytes, for a band's tensors, and again for the chain's weights

    def join_windows(self, steps: Sequence[Step]) -> list[Step]:
        joined: list[Step] = []
        for step in steps:
            joined.append(step)
            if len(joined) < 2 or not isinstance(window := joined[-2], Kernel):
                continue
            if isinstance(window.routine, Sliding) and isinstance(step, Kernel):
                before = joined[-3] if len(joined) > 2 else None
                head = [before] if isinstance(before, Kernel) and self._passes_image(before, window) else []
                tail = [step] if self._passes_image(window, step) else []
                if (head or tail) and (spread := self._by_image_rows([*head, window, *tail], window)):
                    joined[-2 - len(head) :] = [spread] if tail else [spread, step]
        return joined

    def join_rows(self, steps: Sequence[Step]) -> list[Step]:
        joined: list[Step] = []
        run: list[tuple[Kernel, Kernel]] = []  # each as it is, and as a matrix

        def close() -> None:
            spread = self._by_rows([matrix for _, matrix in run])
            joined.extend([spread] if spread else [kernel for kernel, _ in run])
            run.clear()

        for step in steps:
            if isinstance(step, Kernel) and self._weights_fit([step]) and (matrix := _as_matrix(step)):
                if not self._can_run_by_rows([*(earlier for _, earlier in run), matrix]):
                    close()
                run.append((step, matrix))
            else:
                close()
                joined.append(step)
        close()
        return joined

    def _weights_fit(self, kernels: Sequence[Kernel]) -> bool:
        return _weight_bytes(kernels) <= self.budget

    def _passes_image(self, producer: Kernel, consumer: Kernel) -> bool:
        """Whether one hands the other, and no one else, a dense image that is too large for the cache."""
        layer = consumer if isinstance(producer.routine, Sliding) else producer
        if not isinstance(layer.routine, Product) or (layer is consumer and layer.routine.window):
            return False
        made, read = producer.results[0], consumer.operands[0]
        image = dims.product(made.shape[1:])
        return (
            self.uses[made.buffer] == 2
            and made.rank > 3
            and made.shape[1] != 1  # one row cannot be cut into bands
            and isinstance(image, int)
            and image * made.dtype.itemsize > self.budget
            and made.load == Load(made.buffer, 0, dense_strides(made.shape))
            and (read.buffer, read.load.offset) == (made.buffer, 0)
            and (read.shape[:2], read.strides[:2]) == (made.shape[:2], made.strides[:2])
            and layer.operands[1].strides[:2] == (0, 0)
            and _weight_bytes([layer]) <= self.budget // 2
        )

    def _by_image_rows(self, kernels: list[Kernel], sliding: Kernel) -> Spread | None:
        assert isinstance(sliding.routine, Sliding)
        window, (x, *others), result = sliding.routine.window, sliding.operands, sliding.results[0]
        stride, span = window.strides[0], (window.kernel[0] - 1) * window.dilations[0] + 1
        batch, height = result.shape[:2]
        passed = [kernel.results[0] for kernel in kernels[:-1]]
        row_bytes = sum(
            nominal(y.strides[1]) * y.dtype.itemsize * (stride if y.buffer is x.buffer else 1) for y in passed
        )
        most = self.budget // row_bytes  # output rows in a band
        if most < 2 * (span - stride) or most < 1:
            return None  # the rows that neighbouring bands both need would be most of the work
        count = dims.ceil_div(dims.ceil_div(height, most) * batch, THREADS) * THREADS
        rows = dims.clamp(dims.ceil_div(height * batch, count), 1, most)
        bands, index = dims.ceil_div(height, rows), Symbol("band", late=True)

        # One band: `rows` rows of the output from `top`, which read `needed` rows of the input from `first`.
        image, top = index // bands, index % bands * rows
        rows = dims.clamp(height - top, 0, rows)
        reach, room = top * stride - window.before[0], (most - 1) * stride + span
        first = dims.clamp(reach, 0, x.shape[1])
        needed = dims.clamp(dims.minimum(reach + (rows - 1) * stride + span, x.shape[1]) - first, 0, room)

        def inputs(y: Formula) -> Formula:
            return y.narrowed(0, image, 1).narrowed(1, first, needed)

        def outputs(y: Formula) -> Formula:
            return y.narrowed(0, image, 1).narrowed(1, top, rows)

        window = dataclasses.replace(
            window,
            before=with_item(window.before, 0, first - reach),
            output=with_item(window.output, 0, rows),
        )
        middle = dataclasses.replace(
            _viewed(sliding, outputs),
            routine=dataclasses.replace(sliding.routine, window=window),
            operands=(inputs(x), *others),
        )
        at = kernels.index(sliding)
        body = [
            *(_viewed(k, inputs) for k in kernels[:at]),
            middle,
            *(_viewed(k, outputs) for k in kernels[at + 1 :]),
        ]
        homes = {}
        for y in passed:
            view, size = (inputs, room) if y.buffer is x.buffer else (outputs, most)
            homes[y.buffer] = Buffer(y.dtype, (size, y.strides[1])), view(y).load.offset
        return _spread(Tasks(index, batch * bands, [_rehoused(kernel, homes) for kernel in body]))

    def _can_run_by_rows(self, kernels: Sequence[Kernel]) -> bool:
        """Whether each row of each kernel needs only that same row from the others."""
        if len(kernels) > _MAX_CHAIN or not self._weights_fit(kernels):
            return False
        if len({kernel.results[0].shape[0] for kernel in kernels}) > 1:
            return False
        pitches = {kernel.results[0].buffer: kernel.results[0].strides[0] for kernel in kernels}
        return all(
            _stays_in_row(load, formula.shape[1], pitches[load.buffer])
            for kernel in kernels
            for formula in (*kernel.sources, *kernel.results)
            for load in loads(formula.expression)
            if load.buffer in pitches
        )

    def _by_rows(self, kernels: Sequence[Kernel]) -> Spread | None:
        inside = Counter(buffer for kernel in kernels for buffer in (*kernel.reads, *kernel.writes))
        passed = {y.buffer: y for k in kernels for y in k.results if inside[y.buffer] == self.uses[y.buffer]}
        heights = [x.routine.microkernel.rows for x in kernels if isinstance(x.routine, Product)]
        if not passed or len(heights) < 2:
            return None
        total, height = kernels[0].results[0].shape[0], max(heights)
        row_bytes = sum(nominal(y.strides[0]) * y.dtype.itemsize for y in passed.values())
        most = self.budget // 4 // row_bytes // height  # tiles in a band
        if most < 2 or dims.known_le(total * row_bytes, self.budget):
            return None
        rows = dims.clamp(dims.ceil_div(total, THREADS * _BANDS_PER_THREAD * height), 2, most) * height
        index = Symbol("band", late=True)
        top, count = index * rows, dims.clamp(total - index * rows, 0, rows)
        homes = {
            old: (Buffer(y.dtype, (most * height, y.strides[0])), top * y.strides[0])
            for old, y in passed.items()
        }
        body: list[Step] = [
            _rehoused(_viewed(kernel, lambda y: y.narrowed(0, top, count)), homes) for kernel in kernels
        ]
        return _spread(Tasks(index, dims.ceil_div(total, rows), body))


def _spread(tasks: Tasks) -> Spread:
    origins = (name for step in tasks.body if isinstance(step, Kernel) for name in step.origin)
    return Spread([tasks], tuple(dict.fromkeys(origins)))


def _stays_in_row(load: Load, columns: Dim, pitch: Dim) -> bool:
    """Whether row `i` of a matrix reads only row `i` of a buffer whose rows are `pitch` apart."""
    if load.lookups or load.strides[0] != pitch or not isinstance(pitch, int):
        return False
    ends = load.offset, load.offset + (columns - 1) * load.strides[1]
    return all(isinstance(end, int) and 0 <= end < pitch for end in ends)


def _weight_bytes(kernels: Iterable[Kernel]) -> int:
    panels = (kernel.operands[1] for kernel in kernels if isinstance(kernel.routine, Product))
    return sum(nominal(y.shape[-1]) * y.dtype.itemsize for y in panels)


def _viewed(kernel: Kernel, view: Callable[[Formula], Formula]) -> Kernel:
    """The kernel with a view of its leading axes. An operand of lower rank does not have them."""
    result = kernel.results[0]
    operands = tuple(view(x) if x.rank == result.rank else x for x in kernel.operands)
    epilogue = kernel.epilogue and view(Formula(result.shape, kernel.epilogue)).expression
    return Kernel(kernel.routine, operands, (view(result),), kernel.origin, epilogue)


def _as_matrix(kernel: Kernel) -> Kernel | None:
    """The kernel over `[rows, columns]`, if it treats each row alone."""
    routine, rank = kernel.routine, kernel.results[0].rank
    match routine:
        case Product():
            is_rowwise = not routine.window and set(kernel.operands[1].strides[:-1]) <= {0}
        case Reduction():
            is_rowwise = (rank, routine.axis, routine.vector_axis, routine.block) == (2, 1, 1, None)
        case _:
            is_rowwise = isinstance(routine, Map | ConvertRows | RowNormalize | RowSoftmax)
    if not is_rowwise or rank < 2:
        return None
    rows = dims.product(kernel.results[0].shape[:-1])
    if any(y.reshaped((rows, y.shape[-1])) is None for y in (*kernel.sources, *kernel.results)):
        return None
    return _viewed(kernel, lambda y: y.viewed((rows, y.shape[-1])))


def _rehoused(kernel: Kernel, homes: Mapping[Buffer, tuple[Buffer, Dim]]) -> Kernel:
    """`homes` gives a band's own buffer for some old ones, and the old offset that it starts at."""

    def move(load: Load) -> Load:
        if load.buffer is None or load.buffer not in homes:
            return load
        buffer, start = homes[load.buffer]
        return Load(buffer, load.offset - start, load.strides)

    operands, results = (
        tuple(Formula(y.shape, map_loads(y.expression, move)) for y in side)
        for side in (kernel.operands, kernel.results)
    )
    epilogue = kernel.epilogue and map_loads(kernel.epilogue, move)
    return Kernel(kernel.routine, operands, results, kernel.origin, epilogue)
