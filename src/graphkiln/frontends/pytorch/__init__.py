"""From PyTorch to ONNX, through torch's own exporter.

    tracing.py       a module and its example inputs, as an `ExportedProgram`
    ones.py          makes that trace serve an axis of size 1, as well as larger ones
    translating.py   that program as an ONNX model whose weights are inputs
    attention.py     the one operator that is translated here
    conditions.py    what the trace assumed about sizes, as nodes that check it
    weights.py       puts the weights back

The weights stay out of the translation, which is slow, so that one translation serves any values of them.
"""
