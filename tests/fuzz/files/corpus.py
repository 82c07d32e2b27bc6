"""The sound models, expressions and applications that mutants are made from."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.onnx_models import IR_VERSION, array, random

_OPERAND = re.compile(r"(?P<role>[$#])(?:(?P<type>[a-z]\w+)\[(?P<shape>[\w,]*)\]|(?P<json>\[.*?\]|[-.\d]+))")

FEATURES = {
    "a": "double",
    "v": "tensor<float>(x[3])",
    "m": "tensor(x[3],y[2])",
    "query(bits)": "tensor<int8>(x[2])",
}
EXPRESSIONS = [
    "if(a < 2 && !(a ~= 1), -a ^ 2 % 3, ldexp(a, 2), 0.5)",
    "switch(a) { case 1: 2, case 'hat': 3, default: a in [1, -2, \"x\"] }",
    "sum(reduce(v * m, max, x)) + avg(m) + median(m, y){x:1}",
    "map(v, f(p)(p * p + 1)) / join(v, m, f(p,q)(atan2(p, q)))",
    "merge(v, v, f(p,q)(max(p, q))) + map_subspaces(m, f(s)(sum(s, y)))",
    "concat(rename(m, (x, y), (y, z)), v, z)",
    "tensor<float>(i[4],j[2])(m{x:(i - 1), y:(j)} + v[(i)] * i)",
    "tensor(y[2],x[2]):[[1, a], [3e0, 4]] * tensor<bfloat16>(x[2]):{{x:1}: a, {x:0}: 2}",
    "range(x[3]) * diag(x[3],y[3]) + random<float>(y[3])",
    "softmax(xw_plus_b(v, m, 1, x), y) + l2_normalize(expand(v, k), x)",
    "cosine_similarity(v, v, x) + euclidean_distance(v, m, x) + argmax(m, x)",
    "unpack_bits(query(bits), float, little) * sum(hamming($bits, cell_cast(query(bits), int8)))",
    "cell_order(m, max) + max(m, x) + bit(a, 1)  # a comment",
    "tokenInputIds(8, v, v) + tokenTypeIds(8, v, v) * tokenAttentionMask(8, v)",
    " + ".join(f"if(a < {k}, if(v{{x:1}} in [1, {k}], 1, 2), 3)" for k in range(16)),
]

SCHEMA = """\
schema shop inherits base {
    document shop {
        field price type int { indexing: attribute }  # a comment
    }
    constant scale {
        file: constants/scale.json
        type: tensor(x[2])
    }
    onnx-model net {
        file: models/net.onnx
        input "x0": row
        output "y": scores
    }
    rank-profile plain {
        inputs {
            query(q) tensor<float>(x[2])
            query(boost) double: 2
            offset tensor(x[2]): [10, 20]
        }
        rank-properties { query(floor): "-1" }
        function inline dot(a, b) { expression: sum(a * b, x) }
        first-phase {
            expression {
                dot(query(q) * constant(scale), attribute(embedding) + $offset) * query(boost)
            }
        }
    }
}
"""
PROFILE = """\
rank-profile full inherits plain {
    constants {
        cells tensor<float>(x[2],y[2]): file:constants/cells.json
        packed tensor<int8>(x[2]): file:constants/packed.json.lz4
        half: 0.5
    }
    function row() { expression: tensor<float>(d0[1],d1[4])(attribute(price) + d1) }
    second-phase { expression: file:second }
}
"""


def application():
    """The files of an application by name, with the profile first. An `.lz4` file is not yet packed."""
    cells = [{"address": {"x": "0", "y": "1"}, "value": 1.5}, {"address": {"x": 1, "y": 0}, "value": -2}]
    texts = {
        "schemas/shop/full.profile": PROFILE,
        "schemas/shop.sd": SCHEMA,
        "schemas/base.sd": "schema base { document base {\n field embedding type tensor<float>(x[2]) {} } }",
        "schemas/second.expression": "firstPhase * half + sum(cells * packed * onnx(net).scores) + $floor",
        "constants/scale.json": json.dumps({"type": "tensor(x[2])", "values": [1, 3.5]}),
        "constants/cells.json": json.dumps({"cells": cells}),
        "constants/packed.json.lz4": json.dumps({"values": "01FF"}),
    }
    return {name: text.encode() for name, text in texts.items()} | {"models/net.onnx": models()[0]}


@cache
def models():
    """Those in models.txt, in ONNX's binary form."""
    text = Path(__file__).with_name("models.txt").read_text().replace("\n ", "")
    found = []
    for line in text.splitlines():
        if line.startswith("opset"):
            opset = int(line.split()[1])
        elif line and not line.startswith("//"):
            found.append(_model(line, opset).SerializeToString())
    return found


def _model(line, opset):
    inputs, weights = [], []

    def declare(operand):
        name = f"x{len(inputs) + len(weights)}"
        if operand["role"] == "$":
            inputs.append(f"{operand['type']}[{operand['shape']}] {name}".replace("[]", ""))
        else:
            weights.append(numpy_helper.from_array(_elements(operand), name))
        return name

    body, *functions = _OPERAND.sub(declare, line).split("|")
    outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d?\b", body)))
    opsets = f'opset_import: ["": {opset}, "ai.onnx.ml": {5 if "TreeEnsemble<" in body else 3}]'
    text = f"<ir_version: {IR_VERSION}, {opsets}> test ({', '.join(inputs)}) => ({outputs}) {{{body}}}"
    model = onnx.parser.parse_model(text + "".join(f'<domain: "local", {opsets}> {x}' for x in functions))
    model.graph.initializer.extend(weights)
    return model


def _elements(operand):
    if operand["json"]:
        return array(json.loads(operand["json"]))
    dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(operand["type"].upper()))
    shape = json.loads(f"[{operand['shape']}]")
    return random(*shape, dtype=dtype) / 4 if dtype.kind == "f" else np.ones(shape, dtype)
