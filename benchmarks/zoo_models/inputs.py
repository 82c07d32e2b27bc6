"""Made-up pictures, speech and prose, with the statistics of real ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

Feeds = dict[str, np.ndarray]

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
