"""MIGraphX's Python interface: `import graphkiln.compat.migraphx as migraphx`. Its names are MIGraphX's."""

from graphkiln.compat.migraphx._building import instruction_ref, module, op
from graphkiln.compat.migraphx._parsing import get_onnx_operators, parse_onnx, parse_onnx_buffer, parse_tf
from graphkiln.compat.migraphx._programs import (
    get_target,
    load,
    load_buffer,
    program,
    save,
    save_buffer,
    target,
)
from graphkiln.compat.migraphx._quantizing import quantize_bf16, quantize_fp8, quantize_fp16, quantize_int8
from graphkiln.compat.migraphx._values import (
    argument,
    argument_from_pointer,
    create_argument,
    fill_argument,
    generate_argument,
    shape,
)

__all__ = [
    "argument",
    "argument_from_pointer",
    "create_argument",
    "fill_argument",
    "generate_argument",
    "get_onnx_operators",
    "get_target",
    "instruction_ref",
    "load",
    "load_buffer",
    "module",
    "op",
    "parse_onnx",
    "parse_onnx_buffer",
    "parse_tf",
    "program",
    "quantize_bf16",
    "quantize_fp8",
    "quantize_fp16",
    "quantize_int8",
    "save",
    "save_buffer",
    "shape",
    "target",
]
__version__ = "2.16.0"  # of the interface, for clients that test it
