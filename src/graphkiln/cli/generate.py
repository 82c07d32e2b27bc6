"""`graphkiln generate`."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import Annotated

import typer

import graphkiln
from graphkiln.cli.reports import print_line
from graphkiln.errors import InputError, ModelError
from graphkiln.support.text import printable


def generate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder with a decoder and tokenizer.json.")
    ],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The prompt.")],
    max_new_tokens: Annotated[
        int, typer.Option("--max-new-tokens", "-n", help="The most to generate.")
    ] = 256,
    chat: Annotated[bool, typer.Option(help="Use the folder's chat template, if it has one.")] = True,
    temperature: Annotated[float, typer.Option(help="0 picks the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among this much probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="Make the sampling repeatable.")] = None,
    threads: Annotated[int | None, typer.Option(help="By default, one for each core.")] = None,
    target: Annotated[str, typer.Option(help="cpu or gpu. Also --cpu, --gpu.")] = "cpu",
    precision: Annotated[str, typer.Option(help="full, or fast to round operands to 16 bits.")] = "full",
) -> None:
    """Generate text with a language model."""
    from graphkiln.generation.folders import Folder
    from graphkiln.generation.text import Tokenizer

    if re.search("[\\ud800-\\udfff]", text):  # how Python keeps an argument's undecodable bytes
        raise InputError("the prompt is not valid text in this terminal's encoding")
    folder = Folder(model)
    tokenizer = Tokenizer(folder)
    prompt = asked = tokenizer.encode_chat(text) if chat else tokenizer.encode(text)
    inputs = None
    if folder.encoder:
        if folder.reads_sound:
            raise ModelError(f"the encoder in {model} reads sound, not text; use graphkiln.Decoder")
        inputs, prompt = {"input_ids": [asked]}, folder.integers("decoder_start_token_id")
    decoder = graphkiln.Decoder(model, threads, precision=precision, target=target)
    stamps = [time.perf_counter()]

    def timed_tokens() -> Iterator[int]:
        for token in decoder.generate(
            prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            inputs=inputs,
        ):
            stamps.append(time.perf_counter())
            yield token

    for piece in tokenizer.pieces(timed_tokens(), prompt):
        typer.echo(re.sub(r"[^\n\t]+", lambda run: printable(run[0]), piece), nl=False)
    typer.echo()
    if count := len(stamps) - 1:
        read = f"read {len(asked)} tokens at {len(asked) / (stamps[1] - stamps[0]):.1f} tokens/s"
        rate = f" at {(count - 1) / (stamps[-1] - stamps[1]):.1f} tokens/s" if count > 1 else ""
        print_line(f"{read}, and generated {count}{rate}", err=True)
