"""Each job loads a client as its users do, and gives a function that does the work and returns the answers.

Every model is named by its path, so that no client downloads one. A job's docstring is its row in the table.
"""

from pathlib import Path

import numpy as np

from benchmarks.clients import MODELS

SENTENCES = [
    "The ferry leaves the harbour at seven in the morning.",
    "Please bring a warm coat, because the wind is cold.",
    "We will reach the island in time for lunch.",
    "A compiler turns a model into code for one machine, and keeps it for the next start.",
    "Bread needs flour, water, salt and patience.",
    "The library closes early on the last Friday of every month, so return your books before noon.",
    "Two owls nest in the barn.",
    "Nobody had told the orchestra that the concert had been moved to the old railway station.",
]
PASSAGES = [" ".join((SENTENCES * 2)[start : start + count]) for start in range(8) for count in range(1, 5)]


def speech():
    return np.load(MODELS / "recording/speech.npy")


def speak(voice, text):
    """With no noise, since the two engines draw different random numbers."""
    from piper import SynthesisConfig

    chunks = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return np.concatenate([chunk.audio_float_array for chunk in chunks])


def magika():
    """magika | Names the types of 8 files"""
    from magika import Magika

    words = " ".join(SENTENCES).split()
    files = [
        " ".join(PASSAGES),
        "".join(f"def step_{n}(x):\n    return [y + {n} for y in x]\n\n\n" for n in range(40)),
        "".join(f"static int step_{n}(int *x) {{\n    return x[{n}] + 1;\n}}\n\n" for n in range(40)),
        "word,length\n" + "".join(f"{word.strip('.,')},{len(word)}\n" for word in words),
        "[" + ", ".join(f'{{"word": "{word}"}}' for word in words) + "]",
        "<!DOCTYPE html><html><body>" + "".join(f"<p>{x}</p>\n" for x in SENTENCES) + "</body></html>",
        "".join(f"INSERT INTO words (word) VALUES ('{word}');\n" for word in words),
        "".join(f"## Part {n}\n\n- {x}\n- [More](part{n}.md)\n\n" for n, x in enumerate(SENTENCES)),
    ]
    client = Magika()

    def run():
        results = [client.identify_bytes(file.encode()) for file in files]
        return {"types": [str(x.output.label) for x in results], "scores": [x.score for x in results]}

    return run


def rapidocr():
    """rapidocr | Reads a page of 3 lines"""
    import rapidocr
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (800, 600), "white")
    for line, text in enumerate(SENTENCES[:3]):
        ImageDraw.Draw(page).text((30, 80 + 150 * line), text, "black", font_size=28)
    folder = Path(rapidocr.__file__).with_name("models")
    paths = {
        f"{x}.model_path": str(next(folder.glob(f"*_{x.lower()}_*.onnx"))) for x in ("Det", "Cls", "Rec")
    }
    client, pixels = rapidocr.RapidOCR(params={**paths, "Global.log_level": "error"}), np.asarray(page)

    def run():
        result = client(pixels)
        return {"text": list(result.txts), "boxes": result.boxes, "scores": result.scores}

    return run


def silero_vad():
    """silero-vad | Finds the speech in 13 s of sound"""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, sound = load_silero_vad(onnx=True), torch.from_numpy(speech())
    return lambda: {"spans": [(x["start"], x["end"]) for x in get_speech_timestamps(sound, model)]}


def faster_whisper():
    """faster-whisper's VAD | The same"""
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    sound, options = speech(), VadOptions(min_silence_duration_ms=300, speech_pad_ms=30)
    return lambda: {"spans": [(x["start"], x["end"]) for x in get_speech_timestamps(sound, options)]}


def fastembed():
    """fastembed | Embeds 32 passages with MiniLM"""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    client = TextEmbedding(
        name, str(MODELS), specific_model_path=str(MODELS / "minilm"), local_files_only=True
    )
    return lambda: {"embeddings": np.stack(list(client.embed(PASSAGES)))}


def sentence_transformers():
    """sentence-transformers | The same, with `backend="onnx"`"""
    from sentence_transformers import SentenceTransformer

    client = SentenceTransformer(str(MODELS / "sentence_transformer"), backend="onnx")
    return lambda: {"embeddings": client.encode(PASSAGES)}


def piper():
    """piper | Speaks a sentence"""
    from piper import PiperVoice

    voice = PiperVoice.load(MODELS / "voice/voice.onnx")
    return lambda: {"sound": speak(voice, SENTENCES[0])}


def optimum_causal(**options):
    """optimum-onnx | Generates 32 tokens with DistilGPT2"""
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    model = ORTModelForCausalLM.from_pretrained(MODELS / "distilgpt2", **options)
    tokenizer = AutoTokenizer.from_pretrained(MODELS / "distilgpt2")
    settings = {"min_new_tokens": 32, "max_new_tokens": 32, "pad_token_id": tokenizer.eos_token_id}
    prompt = tokenizer(PASSAGES[1], return_tensors="pt")
    return lambda: {"tokens": model.generate(**prompt, **settings, do_sample=False).numpy()}


def optimum_bound():
    """optimum-onnx | The same, with `use_io_binding=True`"""
    return optimum_causal(use_io_binding=True)


def optimum_whisper():
    """optimum-onnx | Transcribes 13 s of sound with Whisper tiny"""
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    model = ORTModelForSpeechSeq2Seq.from_pretrained(MODELS / "whisper")
    processor, sound = AutoProcessor.from_pretrained(MODELS / "whisper"), speech()

    def run():
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        tokens = model.generate(features, language="en", task="transcribe")
        return {"tokens": tokens.numpy(), "text": processor.batch_decode(tokens, skip_special_tokens=True)}

    return run


JOBS = {
    job.__name__: job
    for job in (
        *(magika, rapidocr, silero_vad, faster_whisper, fastembed, sentence_transformers, piper),
        *(optimum_causal, optimum_bound, optimum_whisper),
    )
}
