"""Races both ways in from PyTorch against eager torch and its default backend, and checks the answers.

Needs `pip install ".[torch]" transformers`, and a C++ compiler for the default backend. Each engine has its
default settings, and keeps its code on disk, so a second run is much shorter than the first.
"""

import argparse
import statistics
import sys
import warnings
from functools import partial

import peers  # noqa: F401 (it turns telemetry off)

# isort: split
import torch
import transformers
from measuring import in_turns, warm_mean

import graphkiln

TOKENS = 128
TOLERANCE = 1e-4  # of an output's largest magnitude
ROUND_SECONDS = 0.1
PEERS, ROUTES = ("eager", "default"), ("compile", "backend")


def pictures(batch):
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def sentences(batch):
    """Each after the first is a token shorter, so that the mask matters."""
    mask = torch.arange(TOKENS) < TOKENS - torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(1000, 30000, (batch, TOKENS)), "attention_mask": mask.long()}


MODELS = {
    "resnet50": (transformers.AutoModelForImageClassification, "microsoft/resnet-50", pictures),
    "minilm": (transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", sentences),
    "vit": (transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", pictures),
}


def engines_for(model, example, threads):
    torch.compiler.reset()
    program = graphkiln.compile(model, threads=threads, example_inputs=example)
    return {
        "eager": model,
        "default": torch.compile(model),
        "compile": lambda **inputs: program.run(inputs),
        "backend": torch.compile(model, backend="graphkiln"),
    }


def error_of(outputs, expected):
    errors = [
        (torch.as_tensor(outputs[name]) - x).abs().max() / x.abs().max() for name, x in expected.items()
    ]
    return torch.stack(errors).max().item()


def median_seconds(engines, inputs, rounds):
    runs = [partial(engine, **inputs) for engine in engines.values()]
    turns = in_turns(runs, partial(warm_mean, seconds=ROUND_SECONDS), rounds, pause=0.02)
    return dict(zip(engines, map(statistics.median, turns), strict=True))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("error", "graphkiln leaves")  # or eager torch would be timed in its place

    print(
        f"torch {torch.__version__}, {args.threads} threads. Speed-ups are over the quicker of the first two."
    )
    columns = [f"{name}, ms" for name in PEERS + ROUTES] + [*ROUTES, "error"]
    print(f"{'model':10}{'batch':>6}" + "".join(f"{column:>13}" for column in columns))
    speed_ups, all_agree = {route: [] for route in ROUTES}, True
    for name in args.models:
        loader, repository, inputs_for = MODELS[name]
        engines = engines_for(loader.from_pretrained(repository).eval(), inputs_for(1), args.threads)
        for batch in args.batches:
            inputs = inputs_for(batch)
            outputs = {engine: run(**inputs) for engine, run in engines.items()}
            errors = [error_of(outputs[route], outputs["eager"]) for route in ROUTES]
            all_agree &= all(error <= TOLERANCE for error in errors)
            seconds = median_seconds(engines, inputs, args.rounds)
            for route in ROUTES:
                speed_ups[route].append(min(seconds[peer] for peer in PEERS) / seconds[route])
            cells = [f"{x * 1e3:13.1f}" for x in seconds.values()]
            cells += [f"{speed_ups[route][-1]:12.2f}x" for route in ROUTES]
            print(f"{name:10}{batch:6}{''.join(cells)}{max(errors):13.1e}", flush=True)
    for route, call in zip(ROUTES, ("graphkiln.compile", "torch.compile"), strict=True):
        print(f"{call}: {statistics.geometric_mean(speed_ups[route]):.2f}x, as a geometric mean")
    print("Both agree with eager torch." if all_agree else f"An error is over {TOLERANCE}.")
    sys.exit(not all_agree)


if __name__ == "__main__":
    main()
