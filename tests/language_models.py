"""Tiny random language models, laid out as exporters write them, and their greedy tokens by NumPy."""

import json

import numpy as np
import onnx

from tests.onnx_models import graph, model, node, random, tensor

WORDS, WIDTH, CONTEXT = 23, 16, 600
WEIGHTS = {"words": random(WORDS, WIDTH), "places": random(CONTEXT, WIDTH), "head": random(WIDTH, WORDS)}
CONSTANTS = WEIGHTS | {"one": np.array([1]), "half": np.float32(0.5)}
PAST = "past_key_values.0.key", "past_key_values.0.value"
CROSS, NEW_CROSS = "past_key_values.0.encoder.key", "present.0.encoder.key"
TOKENS = {name: tensor(np.int64, ["batch", "n"]) for name in ("input_ids", "position_ids")}
CACHE = {name: tensor("f", ["batch", 1, "past", WIDTH]) for name in PAST}
OUTPUTS = ["logits", "present.0.key", "present.0.value"]


def greedy(prompt, count, source=(), recurrent=False):
    """It reads the whole text again for each token."""
    text = list(prompt)
    for _ in range(count):
        x = WEIGHTS["words"][text].astype(np.float64) + WEIGHTS["places"][: len(text)]
        weights = np.exp(x @ -x[-1] / WIDTH**0.5)
        hidden = x[-1] + weights @ np.tanh(x) / weights.sum() * 0.5 + WEIGHTS["words"][list(source)].sum(0)
        text.append(int(((hidden + recurrent * x.max(0).clip(0)) @ WEIGHTS["head"]).argmax()))
    return text[len(prompt) :]


def layer(past, outputs=OUTPUTS, extra=None):
    logits, *present = outputs
    x, q, v, y, a, b, c = (f"{logits}_{name}" for name in "xqvyabc")
    return [
        node("Gather", "words input_ids", [a]),
        node("Gather", "places position_ids", [b]),
        node("Add", [a, b], [x]),
        node("Neg", [x], [q]),
        node("Tanh", [x], [v]),
        node("Attention", [q, x, v, "", *past], [y, *present], is_causal=1, q_num_heads=1, kv_num_heads=1),
        node("Mul", [y, "half"], [c]),
        node("Sum", [x, c, *([extra] if extra else [])], [f"{logits}_hidden"]),
        node("MatMul", [f"{logits}_hidden", "head"], [logits]),
    ]


def save(path, nodes, inputs, outputs):
    onnx.save(model(nodes, inputs, outputs, CONSTANTS, opset=23), path)


def write_decoder(folder, **config):
    save(folder / "model.onnx", layer(PAST), TOKENS | CACHE, OUTPUTS)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT} | config))
    return folder


def write_recurrent_decoder(folder):
    """Beside its cache it has a state of fixed size, a running maximum, which is right for the last token."""
    nodes = layer(PAST, extra="present.0.recurrent")
    nodes[3:3] = [
        node("ReduceMax", "logits_x one", "most"),
        node("Max", "most past.0.recurrent", "present.0.recurrent"),
    ]
    state = {"past.0.recurrent": tensor("f", ["batch", 1, WIDTH])}
    save(folder / "net.onnx", nodes, TOKENS | CACHE | state, [*OUTPUTS, "present.0.recurrent"])
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": "net.onnx"}}}))
    return folder


def write_encoder_decoder(folder, merged):
    ids, encoded = {"input_ids": TOKENS["input_ids"]}, tensor("f", ["batch", "source", WIDTH])
    save(folder / "encoder_model.onnx", [node("Gather", "words input_ids", "hidden")], ids, ["hidden"])
    first_inputs = TOKENS | {"encoder_hidden_states": encoded}
    later_inputs = TOKENS | CACHE | {CROSS: tensor("f", ["batch", 1, WIDTH])}

    def first(outputs):
        return [
            node("ReduceSum", "encoder_hidden_states one", outputs[3:]),
            *layer((), outputs[:3], outputs[3]),
        ]

    if not merged:
        save(folder / "decoder_model.onnx", first([*OUTPUTS, NEW_CROSS]), first_inputs, [*OUTPUTS, NEW_CROSS])
        save(folder / "decoder_with_past_model.onnx", layer(PAST, extra=CROSS), later_inputs, OUTPUTS)
        return folder
    a, b = ([f"{side}{n}" for n in range(4)] for side in "ab")
    later = [*layer(PAST, b[:3], CROSS), node("Constant", [], b[3:], value=np.zeros((0, 1, WIDTH), "f"))]
    branches = {"then_branch": graph(later, {}, b), "else_branch": graph(first(a), {}, a)}
    choice = node("If", "use_cache_branch", [*OUTPUTS, NEW_CROSS], **branches)
    inputs = first_inputs | later_inputs | {"use_cache_branch": tensor(bool, [1])}
    save(folder / "decoder_model_merged.onnx", [choice], inputs, [*OUTPUTS, NEW_CROSS])
    return folder
