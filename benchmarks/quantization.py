"""Speed, memory and accuracy of each mode of `graphkiln.quantize`, beside other engines on the same file.

The folder holds resnet50, minilm and gpt2_decode, each as model.onnx and case_0.npz, whose arrays named
"in:NAME" are the inputs to time. Needs `graphkiln[benchmarks]`, and Linux. See docs/quantization.md.
"""

import argparse
import multiprocessing
import re
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage
from casefiles import read_cases
from measuring import durations, in_turns, status_mib
from tokenizers import Tokenizer

import graphkiln
from graphkiln.diagnostics.peers import PEERS, open_peer

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")
TURNS, TURN_SECONDS, PAUSE_SECONDS = 8, 0.15, 0.05


def prose():
    """Paragraphs of the language reference that comes with Python."""
    paragraphs = (" ".join(x.split()) for name in sorted(topics) for x in topics[name].split("\n\n"))
    return list(dict.fromkeys(x for x in paragraphs if len(x) > 200 and re.fullmatch(r"[A-Z][^=>|*]*\.", x)))


def crops(count=108):
    rng, photos = np.random.default_rng(0), [getattr(skimage.data, name)() for name in PHOTOS]
    for index in range(count):
        photo = photos[index % len(photos)]
        side = rng.integers(224, min(photo.shape[:2]) + 1)
        top, left = (rng.integers(size - side + 1) for size in photo.shape[:2])
        rows, columns = (start + np.arange(224) * side // 224 for start in (top, left))
        pixels = (photo[rows][:, columns] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")}


def sentences(count=108):
    tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    for paragraph in prose()[:count]:
        ids = np.trim_zeros(np.array(tokenizer.encode(paragraph).ids, np.int64), "b")[None]  # 0 pads
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def passages(count=12, length=128):
    tokens = Tokenizer.from_pretrained("distilbert/distilgpt2").encode(" ".join(prose())).ids
    empty = np.zeros((1, 12, 0, 64), np.float32)
    past = {f"past_key_values.{layer}.{kind}": empty for layer in range(6) for kind in ("key", "value")}
    for ids in np.reshape(tokens[: count * length], (count, 1, length)):
        yield {
            "input_ids": ids,
            "attention_mask": ids * 0 + 1,
            "position_ids": np.arange(length)[None],
            **past,
        }


def top_class(program, inputs):
    return program.run(inputs)["logits"].argmax()


def embedding(program, inputs):
    mean = program.run(inputs)["last_hidden_state"][0].mean(0)
    return mean / np.linalg.norm(mean)


def surprise(program, inputs):
    logits, following = program.run(inputs)["logits"][0, :-1], inputs["input_ids"][0, 1:]
    logits -= logits.max(1, keepdims=True)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), following])


# For each model: its modes, its samples, how many of them calibrate, what to measure, and how to sum that up.
WEIGHTS_ONLY = ("float16", "int8-weights", "int4-weights")
MODELS = {
    "resnet50": (("int8",), crops, 8, top_class, lambda x, y: f"top-1 {np.mean(x == y):.0%}"),
    "minilm": (
        ("bfloat16", *WEIGHTS_ONLY, "int8-dynamic", "int8"),
        sentences,
        8,
        embedding,
        lambda x, y: f"cosine {(x * y).sum(1).mean():.4f}",
    ),
    "gpt2_decode": (WEIGHTS_ONLY, passages, 0, surprise, lambda x, _: f"perplexity {np.exp(x.mean()):.1f}"),
}


def shortest_times(runners):
    return map(min, in_turns(runners, lambda run: min(durations(run, TURN_SECONDS)), TURNS, PAUSE_SECONDS))


def largest_difference(outputs, ours):
    """The norm of the difference between two engines' outputs, over the norm of ours."""
    return max(np.linalg.norm(outputs[name] - x) / np.linalg.norm(x) for name, x in ours.items())


def resident_megabytes(saved, inputs):
    """What loading and running add to a fresh process."""
    before, program = status_mib("VmRSS"), graphkiln.load(saved)
    program.run(inputs)
    return status_mib("VmRSS") - before


def measure(name, folder, scratch, threads):
    modes, make_samples, calibrating, observe, summarise = MODELS[name]
    samples, original, saved = list(make_samples()), folder / name / "model.onnx", scratch / "model.kiln"
    timed = next(read_cases(folder / name)).inputs
    baseline = graphkiln.compile(original, threads=threads)
    expected = np.array([observe(baseline, x) for x in samples[calibrating:]])
    for mode in ("float32", *modes):
        path, program, observed = original, baseline, expected
        if mode != "float32":
            path, calibration = scratch / "model.onnx", samples[:calibrating] if mode == "int8" else None
            model = graphkiln.quantize(original, mode, calibration, percentile=99.999).SerializeToString()
            path.write_bytes(model)
            program = graphkiln.compile(model, threads=threads)
            observed = np.array([observe(program, x) for x in samples[calibrating:]])
        peers = [open_peer(peer, str(path), timed, threads) for peer in PEERS]
        float32, *times = shortest_times([partial(baseline.run, timed), partial(program.run, timed), *peers])
        program.save(saved)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            memory = pool.apply(resident_megabytes, (saved, timed))
        notes = ["", *(f" ({largest_difference(peer(), program.run(timed)):.1%})" for peer in peers)]
        figures = (f"{seconds * 1e3:.2f}{note}" for seconds, note in zip(times, notes, strict=True))
        cells = [name, mode, *figures, f"{float32 / times[0]:.2f}", f"{memory:.0f}"]
        print("|", " | ".join([*cells, summarise(observed, expected)]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=MODELS, nargs="+", default=MODELS)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    engines = [f"{engine}, ms" for engine in ("graphkiln", *PEERS)]
    print(
        "|", " | ".join(["Model", "Mode", *engines, "Speed-up on float32", "Resident, MiB", "Accuracy"]), "|"
    )
    print("|---|---|" + "---:|" * (len(engines) + 2) + "---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.only:
            measure(name, arguments.folder, Path(scratch), arguments.threads)


if __name__ == "__main__":
    main()
