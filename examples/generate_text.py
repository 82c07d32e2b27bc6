"""Continue a prompt with a decoder that was exported with its cache, as `past_key_values` and `present`.

    pip install '.[text]'
    python examples/generate_text.py decoder.onnx distilbert/distilgpt2 "The kiln was hot, and"

One compiled program serves the prompt and every later step, as the cache grows. This is the loop written
by hand, on `with_feedback`; `graphkiln.Decoder` has it ready made.
"""

import argparse
from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer

import graphkiln


def generate(program: graphkiln.Program, prompt: list[int], count: int) -> Iterator[int]:
    """The likeliest token at each step."""
    caches = {name: spec for name, spec in program.inputs.items() if name.startswith("past_key_values")}
    step = program.with_feedback({name: name.replace("past_key_values", "present") for name in caches})
    empty = {name: np.zeros((1, x.shape[1], 0, x.shape[3]), x.dtype) for name, x in caches.items()}
    new, seen = prompt, 0
    for _ in range(count):
        inputs = {"input_ids": np.array([new]), "attention_mask": np.ones((1, seen + len(new)), np.int64)}
        if "position_ids" in program.inputs:
            inputs["position_ids"] = seen + np.arange(len(new))[None]
        logits = step(inputs if seen else inputs | empty)["logits"]
        new, seen = [int(logits[0, -1].argmax())], seen + len(new)
        yield new[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tokenizer", help="a repository on the Hugging Face hub")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=30)
    args = parser.parse_args()

    tokenizer = Tokenizer.from_pretrained(args.tokenizer)
    prompt = tokenizer.encode(args.prompt).ids
    print(tokenizer.decode([*prompt, *generate(graphkiln.compile(args.model), prompt, args.tokens)]))


if __name__ == "__main__":
    main()
