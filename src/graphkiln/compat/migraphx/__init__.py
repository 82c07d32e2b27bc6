"""MIGraphX's Python interface: `import graphkiln.compat.migraphx as migraphx`. Its names are MIGraphX's."""

from graphkiln.compat.migraphx._building import instruction_ref, module, op
from graphkiln.compat.migraphx._programs import (
    get_target,
    load,
    parse_onnx,
    parse_onnx_buffer,
    program,
    save,
    target,
)
from graphkiln.compat.migraphx._quantizing import quantize_bf16, quantize_fp16, quantize_int8
from graphkiln.compat.migraphx._values import (
    argument,
    create_argument,
    fill_argument,
    generate_argument,
    shape,
)

__all__ = [
    "argument",
    "create_argument",
    "fill_argument",
    "generate_argument",
    "get_target",
    "instruction_ref",
    "load",
    "module",
    "op",
    "parse_onnx",
    "parse_onnx_buffer",
    "program",
    "quantize_bf16",
    "quantize_fp16",
    "quantize_int8",
    "save",
    "shape",
    "target",
]
