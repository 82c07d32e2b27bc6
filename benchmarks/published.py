"""Checks published models against ONNX Runtime, and races it on them.

Needs `pip install onnxruntime huggingface_hub sympy`. See docs/published-models.md.
"""

import argparse
import logging
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import peers  # first, since it turns telemetry off

# isort: split
import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download
from measuring import durations, in_turns

import graphkiln

TURN_SECONDS = 0.2
TOLERANCE = 1e-3  # of an output's largest value


def mask_rcnn(path, arguments):
    if not path.exists():
        exporter = Path(__file__).with_name("export_mask_rcnn.py")
        subprocess.run([arguments.torchvision_python, exporter, path], check=True)
    for height, width in (300, 400), (480, 360):
        noise = np.random.default_rng(0).random((3, height, width), np.float32) - 0.5
        for detections, contrast in ("no", 0.1), ("few", 0.46), ("many", 1.0):
            yield f"{height}x{width}, {detections} detections", {"image": 0.5 + contrast * noise}


def piper(path, _):
    if not path.exists():
        voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        path.write_bytes(Path(hf_hub_download("rhasspy/piper-voices", voice)).read_bytes())
    without_noise = np.array([0, 1, 0], np.float32)  # the middle one scales the durations
    for length in 20, 150:
        phonemes = np.random.default_rng(0).integers(1, 130, (1, length))
        feeds = {"input": phonemes, "input_lengths": np.array([length]), "scales": without_noise}
        yield f"{length} phonemes", feeds


def minilm_optimised(path, _):
    if not path.exists():
        from onnxruntime.transformers.optimizer import optimize_model

        source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        optimize_model(source, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))
    for batch, length in (1, 16), (1, 128), (8, 128):
        tokens = np.random.default_rng(0).integers(1000, 30000, (batch, length))
        mask = np.arange(length) < length - 5 * np.arange(batch)[:, None]
        feeds = {"input_ids": tokens, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * tokens}
        yield f"{batch}x{length} tokens", feeds


# Each makes its file if that is missing, and gives its named cases.
MODELS = {model.__name__: model for model in (mask_rcnn, piper, minilm_optimised)}


class RefuseVariants(logging.Handler):
    def emit(self, record):
        if "variant" in record.getMessage():
            sys.exit(f"one compilation did not serve every case: {record.getMessage()}")


def in_fixed_order(outputs):
    """Detections come sorted by score, and so rounding can swap two whose scores nearly tie."""
    if "boxes" not in outputs:
        return outputs
    order = np.lexsort((outputs["boxes"].sum(1), outputs["labels"]))
    return {name: array[order] for name, array in outputs.items()}


def largest_error(ours, theirs):
    """As a share of each output's largest value."""
    ours, theirs = in_fixed_order(ours), in_fixed_order(dict(zip(ours, theirs, strict=True)))
    errors = [0.0]
    for name, got in ours.items():
        expected = theirs[name]
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            sys.exit(f"{name} is {got.dtype}{got.shape}, not {expected.dtype}{expected.shape}")
        if got.size:
            errors.append(np.abs(got - expected).max() / np.abs(expected).max())
    return np.max(errors)


def median_seconds(call):
    return statistics.median(durations(call, TURN_SECONDS))


def race(name, arguments):
    path = arguments.folder / f"{name}.onnx"
    cases = dict(MODELS[name](path, arguments))
    start = time.perf_counter()
    program = graphkiln.compile(path, threads=arguments.threads)
    print(f"{name}: compiled or loaded in {time.perf_counter() - start:.1f} s")
    if program.fallbacks:
        sys.exit(f"NumPy interprets {program.fallbacks}")
    session = peers.onnxruntime_session(path, arguments.threads)
    for case, feeds in cases.items():
        calls = partial(program.run, feeds), partial(session.run, None, feeds)
        results, expected = (call() for call in calls)
        if not (error := largest_error(results, expected)) <= TOLERANCE:
            sys.exit(f"{case} differs from ONNX Runtime by {error:.1e}")
        turns = in_turns(calls, median_seconds, arguments.turns, pause=0.05)
        ours, theirs = np.min(turns, axis=1) * 1e3
        shape = str(list(expected[0].shape))
        print(
            f"  {case:28}{shape:>18}{error:9.0e}{ours:15.2f}{theirs:18.2f}{theirs / ours:10.2f}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--folder", type=Path, default=platformdirs.user_cache_path("graphkiln-published"))
    parser.add_argument("--torchvision-python", default=sys.executable, help="exports Mask R-CNN")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    log = logging.getLogger("graphkiln")
    log.setLevel(logging.INFO)
    log.addHandler(RefuseVariants())
    print(f"{'first output':>48}{'error':>9}{'graphkiln, ms':>15}{'ONNX Runtime, ms':>18}{'speed-up':>10}")
    for name in arguments.models:
        race(name, arguments)


if __name__ == "__main__":
    main()
