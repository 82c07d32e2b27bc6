"""The second stage of a detector, on scenes in which rounding cannot change what it finds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.random import Generator
from torch import Tensor, nn

from zoo_models.exporting import export, mimic_training, reference_session
from zoo_models.inputs import Feeds, images

IOU_LIMIT = 0.5


class RoiAlign(torch.autograd.Function):
    """Exports as torchvision's roi_align does. `forward` only gives the tracer a shape."""

    @staticmethod
    def forward(_: Any, features: Tensor, boxes: Tensor, image_index: Tensor) -> Tensor:
        return torch.zeros(boxes.shape[0], features.shape[1], 7, 7)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        size = {"output_height_i": 7, "output_width_i": 7}
        return graph.op("RoiAlign", *inputs, **size, sampling_ratio_i=2, spatial_scale_f=1 / 8)


class Suppress(torch.autograd.Function):
    """Exports as NonMaxSuppression. `forward` only gives the tracer a shape."""

    @staticmethod
    def forward(_: Any, *inputs: Tensor) -> Tensor:
        return torch.zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)


class RoiHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential()
        for inputs, outputs in ((3, 32), (32, 64), (64, 256)):
            self.backbone.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()])
        self.mlp = nn.Sequential(nn.Linear(256 * 7 * 7, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        self.classes, self.deltas = nn.Linear(256, 3), nn.Linear(256, 4)

    def forward(self, image: Tensor, proposals: Tensor, score_threshold: Tensor) -> tuple[Tensor, ...]:
        pooled = RoiAlign.apply(self.backbone(image), proposals, torch.zeros_like(proposals[:, 0]).long())
        hidden = self.mlp(pooled.flatten(1))
        scores, deltas = self.classes(hidden).softmax(1)[:, 1:].T, self.deltas(hidden)
        size = proposals[:, 2:] - proposals[:, :2]
        centre = proposals[:, :2] + size * (0.5 + deltas[:, :2] / 10)
        half = size * (deltas[:, 2:] / 5).clamp(max=4.135).exp() / 2
        boxes = torch.cat([centre - half, centre + half], 1).clamp(min=0)
        limits = torch.tensor([100]), torch.tensor([IOU_LIMIT]), score_threshold
        _, labels, kept = Suppress.apply(boxes[None], scores[None], *limits).unbind(1)
        return boxes[kept], scores[labels, kept], labels + 1


def scene(rng: Generator, height: int, width: int, count: int, threshold: float) -> Feeds:
    """An image with proposals that cluster around a dozen objects."""
    objects = rng.uniform([0.2, 0.2, 0.05, 0.05], [0.8, 0.8, 0.2, 0.2], (12, 4))
    centre, half = np.split(rng.choice(objects, count) + rng.normal(0, 0.01, (count, 4)), 2, axis=1)
    boxes = np.hstack([centre - half, centre + half]).clip(0, 1) * [width, height, width, height]
    return {
        "image": images(rng, 1, height, width),
        "proposals": boxes.astype(np.float32),
        "score_threshold": np.array([threshold], np.float32),
    }


def decisive(boxes: np.ndarray, scores: np.ndarray, threshold: float) -> bool:
    """Whether every comparison that suppression makes is too wide for rounding to flip."""
    for row in scores:
        low, high = np.split(boxes[row > threshold], 2, axis=1)
        overlap = (np.minimum(high[:, None], high) - np.maximum(low[:, None], low)).clip(0).prod(2)
        area = (high - low).prod(1)
        iou = overlap / (area[:, None] + area - overlap)
        gaps = np.append(np.diff(np.sort(row[row > threshold])), np.abs(row - threshold))
        if gaps.min() < 1e-4 or (np.abs(iou - IOU_LIMIT) < 1e-3).any():
            return False
    return True


def roi_head(path: Path, rng: Generator) -> list[Feeds]:
    """The last case's threshold leaves no detections."""
    model = RoiHead()
    mimic_training(model.backbone, images(rng, 8, 256, 256))
    for layer in (*model.mlp[::2], model.classes, model.deltas):
        nn.init.kaiming_normal_(layer.weight)
    outputs = ["boxes", "scores", "labels"]
    axes = {"image": {2: "height", 3: "width"}, "proposals": {0: "proposals"}}
    axes |= {name: {0: "detections"} for name in outputs}
    export(model, path, scene(rng, 256, 256, 100, 0.4), outputs, axes, opset=16)

    probe = onnx.load(path)
    candidates = next(node.input[:2] for node in probe.graph.node if node.op_type == "NonMaxSuppression")
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in candidates)
    run = reference_session(probe.SerializeToString()).run

    def stable_scene(height: int, width: int, count: int, threshold: float) -> Feeds:
        for _ in range(1000):
            feeds = scene(rng, height, width, count, threshold)
            boxes, scores = run(candidates, feeds)
            if decisive(boxes[0], scores[0], threshold):
                return feeds
        raise RuntimeError("every scene had a near-tie")

    settings = (256, 256, 100, 0.4), (197, 301, 37, 0.2), (131, 97, 17, 0.999)
    return [stable_scene(*setting) for setting in settings]
