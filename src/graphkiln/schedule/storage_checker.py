"""Checks a memory plan before any code is written for it, since that code has no bounds checks.

The planner compares lifetimes. This plays the steps through instead, and notes what each slot holds.
It treats a buffer as a whole, and visits a step once for each block that encloses it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Origin, TensorType, dims
from graphkiln.ir.graph import where
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.steps import Branch, Kernel, Repeat, Schedule, Spread, Step, Swap, Tasks, flattened
from graphkiln.schedule.storage import MAX_PRIVATE_BYTES, Storage


class UnsafePlan(GraphkilnError):
    """A fault in graphkiln, not in the model."""


def check_storage(schedule: Schedule, storage: Storage) -> None:
    rehearsal = _Rehearsal(schedule, storage)
    rehearsal.play(schedule.steps)
    rehearsal.origin = ()
    for buffer in schedule.outputs:
        rehearsal.read(buffer)


class _Rehearsal:
    def __init__(self, schedule: Schedule, storage: Storage) -> None:
        self.origin: Origin = ()
        self._storage, self._inputs = storage, set(schedule.inputs)
        self._outputs = set(schedule.outputs)
        self._slots = [*storage.planned, *storage.growing]
        self._slot_of = {buffer: number for number, slot in enumerate(self._slots) for buffer in slot}
        self._owner = {buffer: spread for spread, buffers in storage.private.items() for buffer in buffers}
        self._check_places()
        self._spread: Spread | None = None
        self._written: dict[Buffer, None] = {}  # in order, so that a block's own can be taken back
        self._holder: dict[int, Buffer] = {}
        self._lost: set[Buffer] = set()  # another buffer has used their memory since

    def _check_places(self) -> None:
        placed = set(self._inputs)
        for buffer in (x for group in (*self._slots, *self._storage.private.values()) for x in group):
            if buffer in placed or buffer.contents is not None:
                self._refuse(buffer, "has two places")
            placed.add(buffer)
        for buffer in (x for slot in self._storage.planned for x in slot):
            if any(map(dims.is_late, buffer.shape)):
                self._refuse(buffer, "is given room before its size is known")
        for buffer in self._owner:
            if buffer.most_bytes > MAX_PRIVATE_BYTES:
                self._refuse(buffer, "is private to a thread, but its size is not bounded")

    def play(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Kernel | Spread):
                self.origin = step.origin
            match step:
                case Branch():
                    then, otherwise = (self._play_aside(block) for block in step.blocks)
                    self._written.update(dict.fromkeys(then & otherwise))
                case Repeat() | Spread():
                    self._play_many_times(step)
                case Swap():
                    self._swap(step)
                case _:
                    self._compute(step)

    def _compute(self, step: Step) -> None:
        for buffer in step.writes:  # first, since a kernel writes while it is still reading
            if buffer in self._inputs or buffer.contents is not None:
                self._refuse(buffer, "is an input or a constant, but is written")
            self._occupy(buffer)
        for buffer in step.reads:
            self.read(buffer)
        self._written.update(dict.fromkeys(step.writes))
        for buffer in step.writes:
            self._require_intact(buffer)

    def read(self, buffer: Buffer) -> None:
        if buffer in self._inputs or buffer.contents is not None:
            return
        self._require_place(buffer)
        self._require_intact(buffer)
        if buffer not in self._written and 0 not in buffer.shape:
            self._refuse(buffer, "is read before it is written")

    def _occupy(self, buffer: Buffer) -> None:
        self._require_place(buffer)
        if (slot := self._slot_of.get(buffer)) is not None:
            if (holder := self._holder.get(slot, buffer)) is not buffer:
                self._lost.add(holder)
            self._holder[slot] = buffer

    def _swap(self, step: Swap) -> None:
        for buffer in step.a, step.b:
            slot = self._slot_of.get(buffer, -1)
            if slot < len(self._storage.planned) or len(self._slots[slot]) > 1:
                self._refuse(buffer, "is swapped, but has no block of its own")
        if step.a is not step.b:
            self.read(step.b)
            self._written[step.a] = None

    def _play_aside(self, steps: Sequence[Step]) -> set[Buffer]:
        """Gives what the steps are the first to write, which then counts as unwritten again."""
        before = len(self._written)
        self.play(steps)
        return {self._written.popitem()[0] for _ in range(len(self._written) - before)}

    def _play_many_times(self, step: Repeat | Spread) -> None:
        """Buffers that take turns in a slot lose it between trips, so none of them may outlast a trip."""
        sharers: dict[int, set[Buffer]] = {}
        for buffer in (x for inner in flattened([step]) for x in (*inner.reads, *inner.writes)):
            if buffer in self._slot_of:
                sharers.setdefault(self._slot_of[buffer], set()).add(buffer)
        rivals = [buffer for group in sharers.values() if len(group) > 1 for buffer in group]
        if isinstance(step, Repeat):
            self._lost.update(buffer for buffer in rivals if buffer in self._written)
            self.play(step.body)  # with no trips, what it stacks is empty, and so counts as written
            self._lost.update(rivals)
            return
        self._lost.update(rivals)  # the tasks run at once
        self._spread, shared = step, set()
        for tasks in step.groups:
            self._require_own_parts(tasks)
            shared |= self._play_aside(tasks.body).difference(self._owner)
        self._written.update(dict.fromkeys(shared))
        self._spread = None

    def _require_own_parts(self, tasks: Tasks) -> None:
        if dims.known_le(tasks.count, 1):
            return
        for result in (x for step in flattened(tasks.body) if isinstance(step, Kernel) for x in step.results):
            is_own = result.buffer in self._owner or tasks.index in dims.symbols_of(result.load.offset)
            if not is_own and 0 not in result.shape:
                self._refuse(result.buffer, "is written at the same place by several threads")

    def _require_place(self, buffer: Buffer) -> None:
        if buffer in self._owner:
            if self._owner[buffer] is not self._spread:
                self._refuse(buffer, "is private to a thread, but is used outside its task")
        elif buffer not in self._slot_of and (
            buffer not in self._outputs or any(map(dims.is_late, buffer.shape))
        ):
            self._refuse(buffer, "has no place")

    def _require_intact(self, buffer: Buffer) -> None:
        if buffer in self._lost and 0 not in buffer.shape:
            self._refuse(buffer, "shares its memory with another that is alive")

    def _refuse(self, buffer: Buffer, problem: str) -> NoReturn:
        raise UnsafePlan(
            f"{where(self.origin)}the memory plan is unsafe, which is a fault in graphkiln: "
            f"a buffer of {TensorType(buffer.dtype, buffer.shape)} {problem}"
        )
