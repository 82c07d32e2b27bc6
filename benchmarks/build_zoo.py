#!/usr/bin/env python3
"""Build the model zoo: real exports as case folders (see casefiles.py). Needs zoo-requirements.txt.

case_0 is the shape to benchmark; the other cases vary the dynamic axes. Expected outputs come from
ONNX Runtime with graph optimisations off. Delete a model's folder to have it built again.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

Feeds = dict[str, np.ndarray]
Axes = Mapping[str, Mapping[int, str]]
# Writes a model to the path and returns the inputs of its cases.
Builder = Callable[[Path, Generator], list[Feeds]]

BATCH = {0: "batch"}
TOKENS = {0: "batch", 1: "sequence"}
SENTENCES = (
    "The ferry to the islands was cancelled twice last week because of fog.",
    "Could you send me the revised invoice before Friday's meeting?",
    "Researchers found that bumblebees learn to solve puzzles by watching one another.",
    "Preheat the oven to 220 degrees and roast the aubergines until they collapse.",
    "My laptop won't wake from sleep after the update, and the battery drains overnight.",
    "The central bank left interest rates unchanged, citing weak growth in manufacturing.",
    "She had never seen the old library so crowded, not even during examinations.",
    "A late header in the 89th minute sent the visitors through to the semi-final.",
    "Tenants must give two months' written notice unless both parties agree otherwise.",
    "Glaciers in the Alps have lost more than half of their volume since 1900.",
    "Honestly, the second album is better than anything they have recorded since.",
    "Turn left after the bridge and follow the towpath for about three kilometres.",
)


# Inputs


def images(rng: Generator, batch: int, height: int, width: int) -> np.ndarray:
    """Coloured ellipses over a 1/f texture, normalised as for ImageNet."""
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.fftfreq(width)) + 1 / width
    texture = np.fft.ifft2(np.fft.fft2(rng.normal(size=(batch, 4, height, width))) / frequency).real
    pixels = np.full((batch, 3, height, width), 0.45)
    for image in pixels:
        for top, left, tall, wide in rng.uniform([0, 0, 0.04, 0.04], [1, 1, 0.3, 0.3], (12, 4)):
            image[:, np.hypot((y - top) / tall, (x - left) / wide) < 1] = rng.random((3, 1))
    pixels += 0.1 * (texture[:, :1] + 0.4 * texture[:, 1:]) / texture.std()
    mean, deviation = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
    return ((pixels.clip(0, 1) - mean) / deviation).astype(np.float32)


def image_cases(rng: Generator) -> list[Feeds]:
    return [{"pixel_values": images(rng, batch, 224, 224)} for batch in (1, 3, 2)]


def speech(rng: Generator, samples: int) -> np.ndarray:
    """Vowel-like syllables at 16 kHz: harmonics of a gliding pitch under moving formants, plus hiss."""
    seconds = np.arange(samples) / 16000
    knots = np.arange(0, seconds[-1] + 0.2, 0.2)
    pitch, *formants = (
        np.interp(seconds, knots, rng.uniform(low, high, len(knots)))
        for low, high in ((100, 180), (300, 800), (900, 2200), (2400, 3000))
    )
    phase = 2 * np.pi * np.cumsum(pitch) / 16000
    voice = sum(np.sin(k * phase) / (k + ((k * pitch - f) / 40) ** 2) for k in range(1, 30) for f in formants)
    return (0.3 * voice * np.sin(4 * np.pi * seconds) ** 2 + rng.normal(0, 0.003, samples)).astype(np.float32)


def tokenised(
    rng: Generator, tokenizer: Any, batch: int, length: int, sentences: Sequence[str] = SENTENCES
) -> Feeds:
    """Prose padded to `length`. Several rows run from full to a third; a lone row is mostly full."""
    rows = []
    for share in np.linspace(1, 0.35, batch) if batch > 1 else [0.85]:
        prose = " ".join(rng.permutation(sentences))
        rows.append(tokenizer(prose, truncation=True, max_length=round(share * length)))
    return dict(tokenizer.pad(rows, padding="max_length", max_length=length, return_tensors="np"))


# Exporting


class Named(nn.Module):
    """A transformers model with positional inputs and a chosen few of its outputs."""

    def __init__(self, model: nn.Module, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, values, strict=True)))
        return tuple(result[name] for name in self.outputs)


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


def session(model: Path | bytes) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # else int8 sums saturate on AVX2
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


# Vision and speech


def resnet50(path: Path, rng: Generator) -> list[Feeds]:
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    cases = image_cases(rng)
    export(model, path, cases[0], ["logits"], {"pixel_values": BATCH, "logits": BATCH}, opset=17)
    return cases


def mobilenet_v2(path: Path, rng: Generator) -> list[Feeds]:
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000))
    mimic_training(model, images(rng, 16, 224, 224))
    cases = image_cases(rng)
    export(model, path, cases[0], ["logits"], {"pixel_values": BATCH, "logits": BATCH}, opset=13)
    return cases


def vit(path: Path, rng: Generator) -> list[Feeds]:
    model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    cases = image_cases(rng)
    axes = {"pixel_values": BATCH}
    export(model, path, cases[1], ["logits"], axes, opset=20, dynamo=True, external_data=True)
    return cases


def whisper_encoder(path: Path, rng: Generator) -> list[Feeds]:
    model = hf.WhisperModel.from_pretrained("openai/whisper-tiny").get_encoder()
    extractor = hf.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    clips = [[speech(rng, 16000 * length) for length in seconds] for seconds in ([11], [30, 2, 7], [5, 17])]
    cases = [dict(extractor(batch, sampling_rate=16000, return_tensors="np")) for batch in clips]
    export(model, path, cases[1], ["last_hidden_state"], {"input_features": BATCH}, opset=18, dynamo=True)
    return cases


def conv_block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down1, self.down2, self.middle, self.up2, self.up1 = (
            nn.Sequential(conv_block(inputs, outputs), conv_block(outputs, outputs))
            for inputs, outputs in ((3, 32), (32, 64), (64, 128), (128, 64), (96, 32))
        )
        self.grow = nn.ConvTranspose2d(128, 64, 4, stride=2, padding=1)
        self.head = nn.Conv2d(32, 4, 1)

    def forward(self, image: Tensor) -> Tensor:
        full = self.down1(image)
        half = self.down2(functional.max_pool2d(full, 2))
        x = self.middle(functional.max_pool2d(half, 2))
        x = self.up2(torch.cat([self.grow(x), half], 1))
        x = functional.interpolate(x, size=full.shape[2:], mode="bilinear")
        return self.head(self.up1(torch.cat([x, full], 1)))


def unet(path: Path, rng: Generator) -> list[Feeds]:
    cases = [{"image": images(rng, *shape)} for shape in ((1, 128, 128), (3, 68, 100), (1, 36, 21))]
    model = UNet()
    mimic_training(model)
    axes = {0: "batch", 2: "height", 3: "width"}
    export(model, path, cases[0], ["logits"], {"image": axes, "logits": axes}, opset=17)
    return cases


# Detection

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
    run = session(probe.SerializeToString()).run

    def stable_scene(height: int, width: int, count: int, threshold: float) -> Feeds:
        for _ in range(1000):
            feeds = scene(rng, height, width, count, threshold)
            boxes, scores = run(candidates, feeds)
            if decisive(boxes[0], scores[0], threshold):
                return feeds
        raise RuntimeError("every scene had a near-tie")

    settings = (256, 256, 100, 0.4), (197, 301, 37, 0.2), (131, 97, 17, 0.999)
    return [stable_scene(*setting) for setting in settings]


# Text


def minilm(path: Path, rng: Generator, file: str, shapes: Sequence[tuple[int, int]]) -> list[Feeds]:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), path)
    tokenizer = hf.AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    return [tokenised(rng, tokenizer, *shape) for shape in shapes]


def minilm_int8(path: Path, rng: Generator) -> list[Feeds]:
    """Dynamic quantisation amplifies rounding, so this model only catches gross errors.

    Optimised ONNX Runtime differs by 0.06 and onnx.reference by 0.05. Noise of up to 1e-6 in the float
    weights moves real tokens by up to 0.09 and padding by up to 0.2. Ignoring the mask costs 0.3 to 0.9.
    """
    path.with_name("tolerance").write_text("0.25\n")
    return minilm(path, rng, "model_quantized", [(1, 128), (3, 17), (2, 61)])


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


def decode_case(decoder: Decoder, text: Feeds, past: int) -> Feeds:
    """The step that follows the first `past` tokens of `text`, with their true cache."""
    ids, mask = text["input_ids"], text["attention_mask"]
    positions = (mask.cumsum(1) - 1).clip(0)
    feeds = {"input_ids": ids[:, past:], "attention_mask": mask, "position_ids": positions[:, past:]}
    _, *cache = decoder(*map(torch.from_numpy, (ids, mask, positions)))
    for index, state in enumerate(cache):
        feeds[f"past_key_values.{index // 2}.{('key', 'value')[index % 2]}"] = state[:, :, :past].numpy()
    return {name: value.copy() for name, value in feeds.items()}


def decode_step(
    path: Path,
    rng: Generator,
    repository: str,
    shapes: Sequence[tuple[int, int, int]],
    sentences: Sequence[str] = SENTENCES,
    **options: Any,
) -> list[Feeds]:
    """Export a decoder with one case per (batch, past, new tokens). Batches are padded on the left."""
    decoder = Decoder(hf.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32))
    tokenizer = hf.AutoTokenizer.from_pretrained(repository, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    cases = []
    for batch, past, new in [(2, 5, 3), *shapes]:
        text = tokenised(rng, tokenizer, max(batch, 2), past + new, sentences)  # the first row is full
        cases.append(decode_case(decoder, {name: rows[:batch] for name, rows in text.items()}, past))
    example = cases.pop(0)
    cache = list(example)[3:]
    present = [name.replace("past_key_values", "present") for name in cache]
    axes = dict.fromkeys(["input_ids", "position_ids", "logits"], TOKENS)
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {name: {0: "batch", 2: "past"} for name in cache}
    axes |= {name: {0: "batch", 2: "total"} for name in present}
    export(decoder, path, example, ["logits", *present], axes, **options)
    return cases


def gpt2_decode(path: Path, rng: Generator) -> list[Feeds]:
    shapes = [(1, 64, 1), (1, 0, 17), (2, 23, 1), (2, 0, 9)]
    return decode_step(path, rng, "distilbert/distilgpt2", shapes, opset=17)


# Small models, where the cost of a call matters


class GruTagger(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 128, padding_idx=0)
        self.gru = nn.GRU(128, 128, num_layers=2, bidirectional=True, batch_first=True)
        self.tags = nn.Linear(256, 17)

    def forward(self, ids: Tensor) -> Tensor:
        return self.tags(self.gru(self.embedding(ids))[0])


def gru_tagger(path: Path, rng: Generator) -> list[Feeds]:
    tokenizer = hf.AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    shapes = (1, 64), (3, 17), (1, 5)
    cases = [{"input_ids": tokenised(rng, tokenizer, *shape)["input_ids"]} for shape in shapes]
    axes = {"input_ids": TOKENS, "logits": TOKENS}
    model = GruTagger(len(tokenizer))
    mimic_training(model.gru)
    export(model, path, cases[0], ["logits"], axes, opset=14)
    return cases


class LstmStream(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(80, 128, batch_first=True), nn.Linear(128, 12)

    def forward(self, frame: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        hidden, state = self.lstm(frame, (h, c))
        return self.head(hidden.squeeze(1)).softmax(1), *state


def lstm_stream(path: Path, rng: Generator) -> list[Feeds]:
    """One log-mel frame of a keyword spotter, with the state that the frames before it left."""
    model, cases = LstmStream(), []
    mimic_training(model)
    for batch, elapsed in ((1, 40), (3, 17), (2, 0)):
        clips = [speech(rng, 8000) for _ in range(batch)]
        mel = hf.WhisperFeatureExtractor()(clips, sampling_rate=16000, return_tensors="pt").input_features
        *before, frame = mel.mT[:, : elapsed + 1].split(1, dim=1)
        h = c = torch.zeros(1, batch, 128)
        for earlier in before:
            _, h, c = model(earlier, h, c)
        cases.append({"frame": frame.numpy().copy(), "h": h.numpy(), "c": c.numpy()})
    axes = {"frame": BATCH, "keywords": BATCH} | {name: {1: "batch"} for name in ("h", "c", "hn", "cn")}
    export(model, path, cases[0], ["keywords", "hn", "cn"], axes, opset=17)
    return cases


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = nn.Linear(64, 128), nn.Linear(128, 64), nn.Linear(64, 1)
        self.mlp = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2], nn.Sigmoid())

    def forward(self, user: Tensor, item: Tensor, context: Tensor) -> Tensor:
        return self.mlp(torch.cat([user, item, context], 1))


def ranker(path: Path, rng: Generator, batches: Sequence[int]) -> list[Feeds]:
    model, cases = Ranker(), []
    mimic_training(model)
    for batch in batches:
        user, item = rng.standard_normal((2, batch, 24), np.float32)
        context = np.log1p(rng.poisson(1.5, (batch, 16))).astype(np.float32)
        cases.append({"user": user, "item": item, "context": context})
    export(model, path, cases[1], ["score"], dict.fromkeys(cases[1], BATCH), opset=18, dynamo=True)
    return cases


MODELS: dict[str, Builder] = {
    "resnet50": resnet50,
    "mobilenet_v2": mobilenet_v2,
    "minilm": partial(minilm, file="model", shapes=[(1, 128), (3, 17), (2, 61)]),
    "minilm_short": partial(minilm, file="model", shapes=[(1, 16), (5, 11), (1, 3)]),
    "minilm_batch": partial(minilm, file="model", shapes=[(32, 64), (7, 33)]),
    "minilm_int8": minilm_int8,
    "vit": vit,
    "gpt2_decode": gpt2_decode,
    "whisper_encoder": whisper_encoder,
    "gru_tagger": gru_tagger,
    "lstm_stream": lstm_stream,
    "roi_head": roi_head,
    "unet": unet,
    "ranker_mlp": partial(ranker, batches=[1, 3, 17]),
    "ranker_batch": partial(ranker, batches=[1000, 37, 1023]),
}


def build(builder: Builder, folder: Path) -> None:
    """Make the folder outside the zoo and move it in whole, so that nothing sees half a model."""
    with tempfile.TemporaryDirectory(prefix=".zoo-", dir=folder.parent.parent) as staging:
        path = Path(staging, folder.name, "model.onnx")
        path.parent.mkdir()
        torch.manual_seed(0)
        with torch.no_grad():
            cases = builder(path, np.random.default_rng(zlib.crc32(folder.name.encode())))
        onnx.checker.check_model(path)
        reference = session(path)
        names = [output.name for output in reference.get_outputs()]
        for index, feeds in enumerate(cases):
            arrays: dict[str, Any] = {f"in:{name}": value.copy(order="C") for name, value in feeds.items()}
            for name, value in zip(names, reference.run(names, feeds), strict=True):
                if not np.isfinite(value).all():
                    raise ValueError(f"{name} is not finite in case {index}")
                arrays[f"out:{name}"] = value
            np.savez(path.with_name(f"case_{index}.npz"), **arrays)
        path.parent.rename(folder)


def main(models: Mapping[str, Builder], default: str, description: str | None) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=default, metavar="DIR", help="default: %(default)s")
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(models)}")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in models]:
        parser.error(f"no such model: {', '.join(unknown)}")
    root = args.out.expanduser().resolve()
    root.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in args.names or models:
        if (root / name / "model.onnx").exists():
            print(f"{name}: already built", flush=True)
            continue
        start = time.perf_counter()
        try:
            build(models[name], root / name)
            print(f"{name}: built in {time.perf_counter() - start:.0f} s", flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(MODELS, "~/.cache/graphkiln-zoo", __doc__))
