"""Rank sentences by how close their meanings are to a query's.

pip install '.[hub,text]'
python examples/embed_sentences.py "How do I bake bread?" "Knead the dough." "The bus was late."
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphkiln


def embed(program: graphkiln.Program, tokenizer: Tokenizer, sentences: list[str]) -> np.ndarray:
    """A unit vector for each sentence: the mean of its tokens' states."""
    encoded = tokenizer.encode_batch(sentences)
    ids, mask = np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    states = program.run({name: inputs[name] for name in program.inputs})["last_hidden_state"]
    sums = (states * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--repository", default="Xenova/all-MiniLM-L6-v2")
    args = parser.parse_args()

    program = graphkiln.compile(hf_hub_download(args.repository, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_pretrained(args.repository)
    tokenizer.enable_padding()
    query, *vectors = embed(program, tokenizer, [args.query, *args.sentences])
    for similarity, sentence in sorted(zip(vectors @ query, args.sentences, strict=True), reverse=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
