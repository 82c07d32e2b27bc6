"""Encoders of sentences, and one step of a decoder."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from numpy.random import Generator

from zoo_models.exporting import TOKENS, Decoder, export
from zoo_models.inputs import SENTENCES, Feeds, tokenised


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
