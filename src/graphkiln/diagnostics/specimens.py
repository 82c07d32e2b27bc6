"""A small model for each kind of kernel. Inputs whose names start with `w` become its weights."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import ModelProto

_HEADER = '<ir_version: 11, opset_import: ["": 23]> specimen '


def _product(element: str, rows: int, depth: int) -> str:
    inputs = f"{element}[{rows}, {depth}] x, {element}[{depth}, 72] w, {element}[72] w_bias"
    return f"({inputs}) => ({element}[{rows}, 72] y) {{sums = Gemm(x, w, w_bias) y = Relu(sums)}}"


def _attention(element: str, queries: int, keys: int) -> str:
    inputs = f"{element}[1, 2, {queries}, 64] q, {element}[1, 1, {keys}, 64] k, {element}[1, 1, {keys}, 64] v"
    return (
        f"({inputs}) => ({element}[a, b, c, d] y) {{y = Attention<is_causal = {int(queries > 1)}>(q, k, v)}}"
    )


def _on_image(nodes: str, weights: str = "") -> str:
    return (
        f"(float[1, 32, 14, 14] x{weights and f', float[{weights}] w'}) => (float[a, b, c, d] y) {{{nodes}}}"
    )


def _on_rows(nodes: str, element: str = "float", length: int = 300) -> str:
    return f"(float[3, {length}] x) => ({element}[a, b] y) {{{nodes}}}"


def _constant(name: str, *values: int) -> str:
    return f"{name} = Constant<value_ints = {list(values)}>()"


SPECIMENS = {
    "elementwise": _on_rows("e = Erf(x) t = Tanh(x) s = Sigmoid(x) m = Mul(e, t) y = Div(m, s)"),
    "gather": _on_rows(f"{_constant('at', 7, -1, 0)} y = Gather<axis = 1>(x, at)"),
    "product": _product("float", 70, 96),
    "product of one deep row": _product("float", 1, 2048),
    "float16 product": _product("float16", 70, 96),
    "int8 product": "(uint8[40, 64] x, int8[64, 48] w) => (int32[40, 48] y) {y = MatMulInteger(x, w)}",
    # The scale leaves so few bits that every sum is exact, even in the short adders of sm_90.
    "float8 product": """(float[70, 96] x, float[96, 72] w) => (float[70, 72] y) {
        scale = Constant<value_float = 32.0>()
        x8 = QuantizeLinear<output_dtype = 17>(x, scale) w8 = QuantizeLinear<output_dtype = 17>(w, scale)
        a = DequantizeLinear(x8, scale) b = DequantizeLinear(w8, scale) y = MatMul(a, b)}""",
    "convolution": _on_image("y = Conv<pads = [1, 1, 1, 1]>(x, w)", "32, 32, 3, 3"),
    "depthwise convolution": _on_image("y = Conv<group = 32, strides = [2, 2]>(x, w)", "32, 1, 3, 3"),
    "pooling": _on_image("y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)"),
    "long reduction": _on_rows("y = ReduceL2(x)", length=20_000),
    "softmax": _on_rows("y = Softmax(x)"),
    "normalisation": "(float[3, 300] x, float[300] w) => (float[3, 300] y) {y = LayerNormalization(x, w)}",
    "running total": _on_rows("axis = Constant<value_int = 1>() y = CumSum(x, axis)"),
    "attention": _attention("float", 40, 40),
    "float16 attention": _attention("float16", 40, 40),
    "attention of one query": _attention("float", 1, 600),
    "recurrence": """(float[5, 2, 8] x, float[1, 48, 8] w, float[1, 48, 16] w_state)
        => (float[a, b, c, d] y) {y = GRU<hidden_size = 16>(x, w, w_state)}""",
    "sort": _on_rows(f"{_constant('count', 9)} best, y = TopK(x, count)", "int64", length=50),
    "non-zero": _on_rows("positive = Relu(x) y = NonZero(positive)", "int64"),
    "scatter": """(float[3, 300] x, float[3, 1] new) => (float[3, 300] y) {
        at = ArgMax<axis = 1>(x) y = ScatterElements<axis = 1>(x, at, new)}""",
    "regions": _on_image(
        f"""boxes = Constant<value = float[2, 4] {{1, 2, 9, 12, 0, 0, 5.5, 4}}>() {_constant("images", 0, 0)}
        y = RoiAlign<output_height = 3, output_width = 3>(x, boxes, images)"""
    ),
    "suppression": f"""(float[1, 20, 4] boxes, float[1, 2, 20] scores) => (int64[n, 3] y) {{
        {_constant("most", 5)} overlap = Constant<value_floats = [0.2]>()
        y = NonMaxSuppression(boxes, scores, most, overlap)}}""",
}


def specimen(kind: str) -> tuple[ModelProto, dict[str, Any]]:
    """The model, and inputs for it."""
    model, random = onnx.parser.parse_model(_HEADER + SPECIMENS[kind]), np.random.default_rng(0)
    inputs = {}
    for value in list(model.graph.input):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        array = (
            random.uniform(-1, 1, shape) if dtype.kind == "f" else random.integers(256, size=shape)
        ).astype(dtype)
        if value.name.startswith("w"):
            model.graph.input.remove(value)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        else:
            inputs[value.name] = array
    return model, inputs
