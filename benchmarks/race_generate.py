#!/usr/bin/env python3
"""Time text generation beside llama.cpp, on SmolLM2-135M with 8-bit and 4-bit weights.

Needs onnxruntime, huggingface_hub, safetensors, tokenizers, gguf and llama-cpp-python. pip builds the
last for this CPU, in minutes; a generic build of it is much slower, and is not the peer.

Each engine reads a prompt and then picks 32 tokens greedily, in a process of its own that is paused while
another runs. The best round counts, and llama.cpp gets the better of its two attention modes. Tokens are
checked against the float32 model: nine in ten must be among its ten likeliest, given the same text.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from pydoc_data.topics import topics

import peers  # first, since it turns telemetry off

# isort: split
import numpy as np
from huggingface_hub import hf_hub_download
from paused_process import PausedProcess

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = {"int8-weights": "Q8_0", "int4-weights": "Q4_0"}
PROMPTS = (128, 2048)
NEW_TOKENS = 32
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}

Generate = Callable[[list[int]], Iterator[int]]


def write_gguf(path: Path, kind: str) -> None:
    import gguf
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    for add, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ):
        add(config[key])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for key, value in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        value, parts = value.astype(np.float32), key.split(".")[1:-1]
        if parts[0] == "layers":
            name = f"blk.{parts[1]}.{LAYER_NAMES['.'.join(parts[2:])]}"
        else:
            name = {"embed_tokens": "token_embd", "norm": "output_norm"}[parts[0]]
        if name.endswith(("attn_q", "attn_k")):  # llama.cpp rotates neighbours, not halves
            value = value.reshape(-1, 2, half_head, value.shape[1]).swapaxes(1, 2).reshape(value.shape)
        narrow = "F32" if value.ndim == 1 else "Q8_0" if name == "token_embd" else kind
        dtype = gguf.GGMLQuantizationType[narrow]
        writer.add_tensor(f"{name}.weight", gguf.quants.quantize(value, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_onnx(path: Path, model: Path, mode: str) -> None:
    import graphkiln

    path.write_bytes(graphkiln.quantize(model, mode).SerializeToString())


def open_llama(path: Path, threads: int, flash: bool) -> Generate:
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = max(PROMPTS) + 256
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = int(flash)
    context = llama.llama_init_from_model(model, settings)
    words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def generate(new: list[int]) -> Iterator[int]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        while True:
            ids = (llama.llama_token * len(new))(*new)
            if llama.llama_decode(context, llama.llama_batch_get_one(ids, len(new))):
                raise RuntimeError("llama.cpp could not decode")
            new = [int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (words,)).argmax())]
            yield new[0]

    return generate


def step_inputs(new: list[int], seen: int) -> dict[str, np.ndarray]:
    return {
        "input_ids": np.array([new]),
        "attention_mask": np.ones((1, seen + len(new)), np.int64),
        "position_ids": seen + np.arange(len(new))[None],
    }


def empty_cache(shapes: dict[str, list]) -> dict[str, np.ndarray]:
    return {name: np.zeros((1, s[1], 0, s[3]), np.float32) for name, s in shapes.items() if "past" in name}


def open_decoder(path: Path, threads: int) -> Generate:
    import graphkiln

    decoder = graphkiln.Decoder(path, threads=threads, precision="fast")
    return lambda prompt: iter(decoder.generate(prompt, max_new_tokens=NEW_TOKENS + 1, stop=()))


def open_feedback(path: Path, threads: int) -> Generate:
    import graphkiln

    program = graphkiln.compile(path, threads=threads)
    empty = empty_cache({name: spec.shape for name, spec in program.inputs.items()})
    step = program.with_feedback({name: name.replace("past_key_values", "present") for name in empty})

    def generate(new: list[int]) -> Iterator[int]:
        seen = 0
        while True:
            logits = step(step_inputs(new, seen) | ({} if seen else empty))["logits"]
            new, seen = [int(logits[0, -1].argmax())], seen + len(new)
            yield new[0]

    return generate


def serve(open_engine: Callable[[], Generate], pipe: Connection) -> None:
    """For each prompt, reply with the time to the first token, that for each later one, and the tokens."""
    with open(os.devnull, "w") as silence:
        if getattr(open_engine, "func", None) is open_llama:
            os.dup2(silence.fileno(), 2)
    generate = open_engine()
    while prompt := pipe.recv():
        stamps, tokens = [time.perf_counter()], []
        for token in islice(generate(prompt), NEW_TOKENS + 1):
            stamps.append(time.perf_counter())
            tokens.append(token)
        first, *later = np.diff(stamps)
        pipe.send((first, statistics.median(later), tokens))


def is_sensible(model: Path, prompt: list[int], tokens: list[int]) -> bool:
    session = peers.onnxruntime_session(model)
    inputs = step_inputs(prompt + tokens[:-1], 0) | empty_cache(
        {x.name: x.shape for x in session.get_inputs()}
    )
    logits = session.run(["logits"], inputs)[0][0, len(prompt) - 1 :]
    ranks = (logits > logits[np.arange(len(tokens)), tokens][:, None]).sum(1)
    return len(tokens) == NEW_TOKENS + 1 and np.mean(ranks < 10) >= 0.9


def race(engines: dict[str, Callable[[], Generate]], model: Path, text: list[int], rounds: int) -> dict:
    """The best times by engine and prompt length."""
    workers, replies = {}, {}
    with ExitStack() as running:
        for turn in range(rounds):
            # No prompt starts like another, so that no engine can reuse a cache.
            prompts = {n: text[turn * len(PROMPTS) + place :][:n] for place, n in enumerate(PROMPTS)}
            for name, open_engine in engines.items():
                if name not in workers:
                    workers[name] = running.enter_context(PausedProcess(serve, open_engine))
                try:
                    for length, prompt in prompts.items():
                        replies.setdefault((name, length), []).append(workers[name].ask(prompt))
                except (EOFError, ConnectionError):
                    sys.exit(f"{name} failed")
    for (name, length), results in replies.items():
        if not is_sensible(model, prompts[length], results[-1][2]):
            sys.exit(f"{name} gave unlikely tokens after a prompt of {length}")
    return {key: np.min([reply[:2] for reply in results], axis=0) for key, results in replies.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="the float32 export, smollm2_decode/model.onnx")
    parser.add_argument("--feedback", action="store_true", help="use Program.with_feedback, not Decoder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    for bar in ("--min-prompt", "--min-token"):
        parser.add_argument(bar, type=float, default=0.0, metavar="RATIO", help="for the worst speed-up")
    args = parser.parse_args()

    from tokenizers import Tokenizer

    text = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).encode(topics["types"]).ids
    speedups = []
    print(f"{'weights':14}{'prompt':8}{'first token, ms':34}each later token, ms")
    for mode, kind in MODES.items():
        ours, theirs = args.model.with_name(f"{mode}.onnx"), args.model.with_name(f"{kind}.gguf")
        write_onnx(ours, args.model, mode)
        write_gguf(theirs, kind)
        engines = {
            "graphkiln": partial(open_feedback if args.feedback else open_decoder, ours, args.threads),
            "llama.cpp": partial(open_llama, theirs, args.threads, False),
            "llama.cpp, flash": partial(open_llama, theirs, args.threads, True),
        }
        best = race(engines, args.model, text, args.rounds)
        for length in PROMPTS:
            mine, *others = (1e3 * best[name, length] for name in engines)
            peer = np.min(others, axis=0)
            speedups.append(peer / mine)
            cells = (f"{a:.4g} against {b:.4g}: {b / a:.2f}x" for a, b in zip(mine, peer, strict=True))
            print(f"{mode:14}{length:<8}" + "".join(f"{cell:34}" for cell in cells), flush=True)
    prompt, token = np.min(speedups, axis=0)
    print(f"worst speed-up on llama.cpp: first token {prompt:.2f}, later tokens {token:.2f}")
    return 0 if prompt >= args.min_prompt and token >= args.min_token else 1


if __name__ == "__main__":
    sys.exit(main())
