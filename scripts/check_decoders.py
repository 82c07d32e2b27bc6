#!/usr/bin/env python3
"""Export some language models with optimum, and check that `Decoder` gives transformers' greedy tokens.

It needs the packages of `benchmarks/clients/requirements.txt`, and downloads the models.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import transformers
from optimum.exporters.onnx import main_export

import graphkiln

NEW_TOKENS = 40
TEXT = "Translate to German: The kiln was hot, and the potter waited until morning to open it."
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("text-generation", transformers.AutoModelForCausalLM),
    "google/flan-t5-small": ("text2text-generation", transformers.AutoModelForSeq2SeqLM),
    "openai/whisper-tiny": ("automatic-speech-recognition", transformers.AutoModelForSpeechSeq2Seq),
}


def agrees(repository: str, folder: Path, speech: np.ndarray) -> bool:
    task, kind = MODELS[repository]
    if not folder.exists():
        main_export(repository, folder, f"{task}-with-past", do_validation=False, dtype="fp32")
    model, processor = (
        kind.from_pretrained(repository).float(),
        transformers.AutoProcessor.from_pretrained(repository),
    )
    if task == "automatic-speech-recognition":
        given = processor(speech, sampling_rate=16000, return_tensors="pt")
        options = {"language": "en", "task": "transcribe", "return_dict_in_generate": True}
    else:
        given, options = processor(TEXT, return_tensors="pt"), {"return_dict_in_generate": True}
    output = model.generate(
        **given, **options, max_new_tokens=NEW_TOKENS, do_sample=False, output_scores=True
    )
    text, count = output.sequences[0].tolist(), len(output.scores)
    inputs = {name: x.numpy() for name, x in given.items()} if model.config.is_encoder_decoder else None
    ours = list(graphkiln.Decoder(folder).generate(text[:-count], max_new_tokens=NEW_TOKENS, inputs=inputs))
    is_same = ours == text[-count:]
    print(
        f"{repository}: {count} tokens, {'the same' if is_same else 'different'}: {processor.decode(ours)!r}"
    )
    return is_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the exports are kept")
    parser.add_argument("speech", type=Path, help="an .npy file of English speech, at 16 kHz")
    args = parser.parse_args()
    results = [agrees(name, args.folder / name.split("/")[1], np.load(args.speech)) for name in MODELS]
    print(f"{sum(results)} of {len(results)} give transformers' tokens")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
