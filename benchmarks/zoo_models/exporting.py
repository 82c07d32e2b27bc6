"""From a torch module to an ONNX file, and the engine that gives its expected outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from peers import onnxruntime_session
from torch import Tensor, nn

from zoo_models.inputs import Feeds

Axes = Mapping[str, Mapping[int, str]]

BATCH = {0: "batch"}
TOKENS = {0: "batch", 1: "sequence"}


class Named(nn.Module):
    """A transformers model with positional inputs and a chosen few of its outputs."""

    def __init__(self, model: nn.Module, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, values, strict=True)))
        return tuple(result[name] for name in self.outputs)


class Decoder(nn.Module):
    """A causal language model whose key/value cache is a flat list of inputs and outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        ids, mask, positions, *past = values
        cache: Any = hf.DynamicCache(list(zip(past[::2], past[1::2], strict=True)) or None)
        logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(state for layer in cache.layers for state in (layer.keys, layer.values))


def export(
    model: nn.Module,
    path: Path,
    example: Feeds,
    outputs: Sequence[str],
    axes: Axes,
    *,
    opset: int,
    dynamo: bool = False,
    external_data: bool = False,
) -> None:
    """Export with either torch exporter. Dynamic axes must be longer than 1 in `example`."""
    if isinstance(model, hf.PreTrainedModel):
        model = Named(model, list(example), outputs)
    shapes = tuple(axes.get(name) for name in example)
    dynamic: dict[str, Any] = {"dynamic_axes": axes}
    if dynamo:
        dynamic = {"dynamic_shapes": (shapes,) if isinstance(model, Named | Decoder) else shapes}
    torch.onnx.export(
        model.eval(),
        tuple(torch.from_numpy(value) for value in example.values()),
        path,
        input_names=list(example),
        output_names=outputs,
        opset_version=opset,
        dynamo=dynamo,
        external_data=external_data,
        verbose=False,
        **dynamic,
    )


def mimic_training(model: nn.Module, sample: np.ndarray | None = None) -> None:
    """Give a fresh network uneven weights, biases and scales, and fit its BatchNorms to `sample`."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
        else:
            nn.init.kaiming_normal_(parameter, nonlinearity="linear")
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.bias.add_(0.5)
    if sample is not None:
        model.train()(torch.from_numpy(sample))


def reference_session(model: Path | bytes) -> Any:
    return onnxruntime_session(model, threads=1, exact_int8=True, optimised=False)
