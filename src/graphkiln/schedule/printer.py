"""Shows a schedule as text. `%n` is a buffer, and `wn` a constant one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from graphkiln.schedule.expressions import Apply, Buffer, Expression, Literal, Load, walk
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.steps import Assign, Branch, Check, Kernel, Read, Repeat, Schedule, Spread, Step, Swap


def format_schedule(schedule: Schedule) -> str:
    printer = _Printer()
    inputs = ", ".join(printer.typed(Formula.of(buffer)) for buffer in schedule.inputs)
    body = list(printer.block(schedule.steps))
    outputs = ", ".join(map(printer.name, schedule.outputs))
    return "\n".join([f"schedule({inputs})", *body, f"  return {outputs}"])


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[Buffer, int] = {}

    def name(self, buffer: Buffer) -> str:
        number = self._numbers.setdefault(buffer, len(self._numbers))
        return f"%{number}" if buffer.contents is None else f"w{number}"

    def typed(self, formula: Formula) -> str:
        return f"{self.name(formula.buffer)}: {formula.dtype}[{', '.join(map(str, formula.shape))}]"

    def block(self, steps: Sequence[Step]) -> Iterator[str]:
        return (f"  {line}" for step in steps for line in self._step(step))

    def _step(self, step: Step) -> Iterator[str]:
        match step:
            case Kernel():
                operands = ", ".join(self._expression(operand.expression) for operand in step.operands)
                results = ", ".join(map(self.typed, step.results))
                call = f"{results} = {type(step.routine).__name__}({operands})"
                epilogue = f" then {self._expression(step.epilogue)}" if step.epilogue else ""
                yield call + epilogue + (f"  # {', '.join(step.origin)}" if step.origin else "")
            case Check():
                yield f"check {step.condition.a} {step.condition.relation} {step.condition.b}"
            case Read():
                yield f"{', '.join(map(str, step.symbols))} = read {self.name(step.source.buffer)}"
            case Assign():
                yield ", ".join(f"{symbol} = {dim}" for symbol, dim in step.values.items())
            case Swap():
                yield f"swap {self.name(step.a)}, {self.name(step.b)}"
            case Branch():
                yield from (f"if {step.condition}:", *self.block(step.then))
                yield from ("else:", *self.block(step.otherwise))
            case Repeat():
                condition = "" if step.condition == 1 else f" while {step.condition}"
                yield from (f"for {step.index} < {step.count}{condition}:", *self.block(step.body))
            case Spread():
                for tasks in step.groups:
                    yield from (f"in parallel, for {tasks.index} < {tasks.count}:", *self.block(tasks.body))

    def _expression(self, root: Expression) -> str:
        """A part that is used twice is named, since spelling it out each time could take exponential room."""
        parts = list(walk(root))
        uses = Counter(operand for part in parts for operand in part.operands)
        texts: dict[Expression, str] = {}
        named: list[str] = []
        for part in parts:
            operands = ", ".join(texts[operand] for operand in part.operands)
            if isinstance(part, Apply):
                texts[part] = f"{part.dtype if part.function == 'cast' else part.function}({operands})"
                if uses[part] > 1:
                    named.append(f"t{len(named)} = {texts[part]}; ")
                    texts[part] = f"t{len(named) - 1}"
            elif isinstance(part, Load):
                source = self.name(part.buffer) if part.buffer else "index"
                texts[part] = f"{source}[{operands}]" if operands else source
            else:
                texts[part] = str(part.value) if isinstance(part, Literal) else "result"
        return "".join(named) + texts[root]
