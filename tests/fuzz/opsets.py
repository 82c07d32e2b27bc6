"""Steps are written for the newest opset. This spells their nodes as an older one has them."""

import onnx

from tests.fuzz.peer import need

OPSETS = [*range(7, 24), 11, 13, 13, 17, 17, 18, 21, *[23] * 8]  # exporters favour a few

_REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]
# The opset from which these operands, after the first, are no longer attributes.
_ONCE_ATTRIBUTES = {
    **{"Reduce" + kind: (18, ["axes"]) for kind in _REDUCTIONS},
    **dict.fromkeys(["ReduceSum", "Squeeze", "Unsqueeze"], (13, ["axes"])),
    "Clip": (11, ["min", "max"]),
    "Pad": (11, ["pads", "value"]),
    "Slice": (10, ["starts", "ends", "axes"]),
    "TopK": (10, ["k"]),
    "Upsample": (9, ["scales"]),
}


def spelt(opset, operator, operands, attributes):
    """The node's operands and attributes. An option that the opset lacks is dropped."""
    if "domain" in attributes:
        return operands, attributes
    need(onnx.defs.has(operator, opset))
    known = onnx.defs.get_schema(operator, opset).attributes
    attributes = {name: value for name, value in attributes.items() if name in known}
    since, names = _ONCE_ATTRIBUTES.get(operator, (0, []))
    if opset >= since:
        return operands, attributes
    for name, x in zip(names, operands[1:], strict=False):
        if x is not None:
            need(x.is_constant and x.arrays[0].size)
            attributes[name] = _as_attribute(x.arrays[0], known[name].type)
    return operands[:1], attributes


def _as_attribute(array, kind):
    if kind == kind.FLOAT:
        return float(array.item())
    return array.item() if kind == kind.INT else array.tolist()
