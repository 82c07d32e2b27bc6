"""Draws a model's ONNX nodes, with a box around those that became one kernel."""

from __future__ import annotations

import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator

from graphkiln.diagnostics.surgery import Surgeon, label_of, reads_of
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.onnx.loading import load_file
from graphkiln.ir import Module
from graphkiln.runtime.options import Options
from graphkiln.schedule.expressions import Apply
from graphkiln.schedule.steps import Kernel, Map, flattened
from graphkiln.support.text import printable
from graphkiln.targets import cpu

_PREAMBLE = """digraph model {
  graph [fontname=Helvetica fontsize=11 labeljust=l ranksep=0.25 style="rounded,filled" color="#e08a3c"
         fillcolor="#fdf0e3" fontcolor="#9a4d00"]
  node [fontname=Helvetica fontsize=11 shape=box style="rounded,filled" fillcolor=white height=0.3]
  edge [color="#666666" arrowsize=0.6]"""
_PORT = 'style=filled fillcolor="#dcebf7" color="#5b8db8"'
_FREE = 'style="rounded,dashed" color="#999999" fontcolor="#777777"'
_INTERPRETED = 'fillcolor="#f8d0d0"'
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def draw_model(path: str, module: Module, options: Options, suffix: str) -> bytes:
    """The contents of a file with that suffix. `module` is the model at `path`, as imported."""
    form = suffix.lower().lstrip(".")
    if form not in ("dot", "svg", "png"):
        raise GraphkilnError("--draw takes a file that ends in .dot, .svg or .png")
    if form != "dot" and not shutil.which("dot"):
        raise GraphkilnError(f"a .{form} file needs Graphviz: apt install graphviz, or draw a .dot")
    drawing = "\n".join(_dot_lines(Surgeon(load_file(path)), module, options)).encode()
    if form == "dot":
        return drawing
    done = subprocess.run(["dot", f"-T{form}"], input=drawing, capture_output=True)
    if done.returncode:
        raise GraphkilnError(f"Graphviz failed: {done.stderr.decode(errors='replace')}")
    return done.stdout


def _dot_lines(surgeon: Surgeon, module: Module, options: Options) -> Iterator[str]:
    prepared, has_kernel = cpu.prepare(module.graph), cpu.PIPELINE.splitter.has_kernel
    interpreted = {name for node in prepared.walk() if not has_kernel(node) for name in node.origin}
    programs = [cpu.write_program(part, options) for part in cpu.PIPELINE.native_parts(prepared)]
    steps = [step for program in programs for step in flattened(program.schedule.steps)]
    kernels_of = defaultdict(list)
    kernels = [step for step in steps if isinstance(step, Kernel)]
    for kernel in sorted(kernels, key=lambda x: isinstance(x.routine, Map)):  # a map often only prepares data
        for name in _nodes_in(kernel):
            kernels_of[name].append(kernel)

    yield _PREAMBLE
    drawn = {name: f"input{index}" for index, name in enumerate(module.inputs)}
    boxes: defaultdict[Kernel, list[int]] = defaultdict(list)
    for index in sorted(surgeon.ancestors(module.outputs) & surgeon.variable):
        node = surgeon.nodes[index]
        label = label_of(node)
        if label in kernels_of:
            boxes[kernels_of[label][0]].append(index)
        style = "" if label in kernels_of else _INTERPRETED if label in interpreted else _FREE
        yield f"  node{index} [label={_quoted(node.op_type)} tooltip={_quoted(label)} {style}]"
        drawn |= dict.fromkeys(node.output, f"node{index}")
        sources = dict.fromkeys(drawn[name] for name in reads_of(node) if name in drawn)
        yield from (f"  {source} -> node{index}" for source in sources)
    for number, (kernel, members) in enumerate(boxes.items()):
        title = _quoted(type(kernel.routine).__name__)
        yield f"  subgraph cluster{number} {{ label={title}; {' '.join(f'node{x}' for x in members)} }}"
    for side, specs in (("input", module.inputs), ("output", module.outputs)):
        for index, (name, spec) in enumerate(specs.items()):
            yield f"  {side}{index} [label={_quoted(name, str(spec))} {_PORT}]"
            if side == "output" and name in drawn:
                yield f"  {drawn[name]} -> output{index}"
    yield "}\n"


def _nodes_in(kernel: Kernel) -> set[str]:
    """With the elementwise work that it does as it reads its operands."""
    parts = (part for operand in kernel.operands for part in operand.parts if isinstance(part, Apply))
    return {*kernel.origin, *(name for part in parts for name in part.origin)}


def _quoted(*lines: str) -> str:
    escaped = (printable(line).translate(_ESCAPES) for line in lines)
    return '"' + "\\n".join(escaped) + '"'
