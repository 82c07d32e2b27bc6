"""Puts the models that do not come with their clients in `MODELS`, with a recording made by one of them."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.clients import MODELS
from benchmarks.clients.jobs import SENTENCES, speak


def fetch(repository, files, folder):
    for file, name in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(hf_hub_download(repository, file), folder / name)


def voice(folder):
    stem = "en/en_US/ljspeech/medium/en_US-ljspeech-medium"
    fetch("rhasspy/piper-voices", {f"{stem}{end}": f"voice{end}" for end in (".onnx", ".onnx.json")}, folder)


def recording(folder):
    """Three sentences with a second of faint noise around each, at 16 kHz."""
    from piper import PiperVoice
    from scipy.signal import resample_poly

    speaker = PiperVoice.load(MODELS / "voice/voice.onnx")
    parts = [pause := np.random.default_rng(0).normal(0, 1e-3, 16000)]
    for sentence in SENTENCES[:3]:
        parts += [resample_poly(speak(speaker, sentence), 16000, speaker.config.sample_rate), pause]
    np.save(folder / "speech.npy", np.concatenate(parts).astype(np.float32))


def minilm(folder):
    files = "config.json special_tokens_map.json tokenizer.json tokenizer_config.json onnx/model.onnx"
    fetch("Xenova/all-MiniLM-L6-v2", {file: file for file in files.split()}, folder)


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx").save(str(folder))


def exported(repository, task, folder):
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task, do_validation=False)


def distilgpt2(folder):
    exported("distilbert/distilgpt2", "text-generation-with-past", folder)


def whisper(folder):
    exported("openai/whisper-tiny", "automatic-speech-recognition-with-past", folder)


def prepare():
    MODELS.mkdir(parents=True, exist_ok=True)
    for make in (voice, recording, minilm, sentence_transformer, distilgpt2, whisper):
        if not (MODELS / make.__name__).exists():
            with tempfile.TemporaryDirectory(dir=MODELS) as scratch:
                (folder := Path(scratch, make.__name__)).mkdir()
                make(folder)
                folder.rename(MODELS / make.__name__)


if __name__ == "__main__":
    prepare()
