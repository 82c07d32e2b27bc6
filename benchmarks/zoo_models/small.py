"""Small models, where the cost of a call matters."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from numpy.random import Generator
from torch import Tensor, nn

from zoo_models.exporting import BATCH, TOKENS, export, mimic_training
from zoo_models.inputs import Feeds, speech, tokenised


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
