"""Reads a prompt, and then picks one token at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from graphkiln import compilation
from graphkiln.errors import InputError, ModelError
from graphkiln.generation import names
from graphkiln.generation.folders import Folder
from graphkiln.generation.recipe import compile_decoder
from graphkiln.generation.sampling import Sampler
from graphkiln.generation.steps import Step
from graphkiln.runtime.device_tensors import to_numpy
from graphkiln.runtime.elements import Array
from graphkiln.runtime.inputs import conform
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Tensors
from graphkiln.runtime.stream import Stream

_ENCODED, _ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
_BATCHING_GAIN = 8  # roughly how much quicker a token is read in a prompt than in a step of its own


@dataclass
class _Text:
    """The tokens that the model has read, and the state that they have left."""

    tokens: list[int]
    stream: Stream
    fixed: Tensors  # inputs that are the same at every step
    tables: object = None  # the choice among constants that the state was made with


class Decoder:
    """A language model, compiled to generate one sequence at a time. Threads may share it.

    Args:
        model: A folder as optimum or onnxruntime-genai writes it, or a decoder's ONNX file.
        threads: As for `graphkiln.compile`.
        precision: As for `graphkiln.compile`.
        target: As for `graphkiln.compile`. On a GPU, the cache stays there.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        threads: int | None = None,
        *,
        precision: str = "full",
        target: str = "cpu",
    ) -> None:
        options = Options(target, threads, precision=precision).checked()
        self._target = target
        self._folder = folder = Folder(model)
        self._first = self._later = Step(compile_decoder(folder.later, options, is_first=False), folder.later)
        if folder.first != folder.later or names.BRANCH in self._later.program._inputs:
            self._first = Step(compile_decoder(folder.first, options, is_first=True), folder.first)
            self._later.piece = 1  # it may have been traced with one token, and so with no causal mask
        if not self._later.feedback:
            raise ModelError(f"{folder.later} is not a decoder with a cache: no input takes its state back")
        encoder = folder.encoder if self._first.others else None
        self._encoder = encoder and compilation.compile(encoder, target, threads, precision=precision)
        # An encoder may also give the keys and values that the decoder attends to.
        self._crossing = names.feedback_between(
            self._first.others, self._encoder.outputs if self._encoder else ()
        )
        encoded = [_ENCODED, _ENCODER_MASK, *self._crossing] if self._encoder else []
        self._first.require_others(encoded)
        self._handed_on = names.feedback_between(self._later.program.inputs, self._first.program.outputs)
        self._later.require_others([*encoded, *self._handed_on])
        self._empty = self._placed(self._first.empty_state(folder.window_rows))
        words = (self._later.program.outputs[self._later.logits].shape or [""])[-1]
        self._words = words if isinstance(words, int) else next(iter(folder.integers("vocab_size")), 2**31)
        self._context, self._ends = folder.context, folder.integers("eos_token_id")
        self._never, self._never_first = (
            np.array([x for x in folder.integers(name) if 0 <= x < self._words], np.intp)
            for name in ("suppress_tokens", "begin_suppress_tokens")
        )
        self._idle: deque[_Text] = deque(maxlen=1)  # the last text, unless a generator is still using it

    def generate(
        self,
        prompt_ids: Iterable[int],
        *,
        max_new_tokens: int,
        stop: Iterable[int] | int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> Iterator[int]:
        """Yields the ids of the tokens that follow, up to a stop token or the end of the model's context.

        Args:
            prompt_ids: The text so far. Where it starts as the last one did, that work is reused.
            max_new_tokens: The most tokens to yield.
            stop: Tokens that end the text once they have been yielded. By default, the folder's end tokens.
            temperature: 0 picks the likeliest token. Otherwise the logits are divided by it, and sampled.
            top_k: Samples only among this many of the likeliest tokens.
            top_p: Samples only among the fewest tokens whose probabilities add up to this.
            seed: Makes the sampling repeatable.
            inputs: The encoder's inputs, if the model has one.
        """
        prompt = _ids(prompt_ids, "the prompt")
        if not prompt:
            raise InputError("the prompt is empty: it needs at least one token")
        if outside := [token for token in prompt if not 0 <= token < self._words]:
            raise InputError(f"token id {outside[0]} is out of range for a vocabulary of {self._words}")
        if self._context is not None and len(prompt) > self._context:
            raise InputError(
                f"a prompt of {len(prompt)} tokens is past the model's context of {self._context}"
            )
        if not (isinstance(max_new_tokens, Integral) and max_new_tokens >= 0):
            raise InputError(f"max_new_tokens must be an integer that is at least 0, not {max_new_tokens!r}")
        count = min(max_new_tokens, self._context + 1 - len(prompt)) if self._context else max_new_tokens
        ends = set(self._ends if stop is None else _ids(stop, "stop"))
        pick = Sampler(temperature, top_k, top_p, seed)
        return self._tokens(prompt, count, ends, pick, self._placed(self._encode(inputs)))

    def _placed(self, tensors: Tensors) -> Tensors:
        if self._target != "gpu":
            return tensors
        from graphkiln.targets.gpu import sent  # a start from the cache imports no target

        return sent(tensors)

    def _encode(self, inputs: Mapping[str, Any] | None) -> Tensors:
        if not isinstance(inputs, Mapping | None):
            raise InputError(f"`inputs` must be a dict of arrays by name, not a {type(inputs).__name__}")
        if not self._encoder:
            if inputs:
                raise InputError("`inputs` are for an encoder, and this model has none")
            return {}
        specs = self._encoder.inputs
        if not inputs:
            raise InputError(f"this model has an encoder, so `inputs` must be a dict that gives {specs}")
        given = dict(inputs)
        if "attention_mask" in specs and "input_ids" in specs and "input_ids" in given:
            ids = conform({"input_ids": specs["input_ids"]}, {"input_ids": given["input_ids"]})["input_ids"]
            given.setdefault("attention_mask", np.ones_like(ids, specs["attention_mask"].dtype))
        results = self._encoder.run(given)
        encoded = next(iter(results.values()))
        if len(encoded) != 1:
            raise InputError(f"`inputs` must be a batch of one, not of {len(encoded)}")
        mask = np.array(given["attention_mask"]) if "attention_mask" in given else None
        return {name: results[source] for name, source in self._crossing.items()} | {
            _ENCODED: encoded,
            _ENCODER_MASK: np.ones(encoded.shape[:2], np.int64) if mask is None else mask,
        }

    def _tokens(
        self, prompt: list[int], count: int, ends: set[int], pick: Sampler, encoded: Tensors
    ) -> Iterator[int]:
        if not count:
            return
        text = self._resumed(prompt)
        if text:
            logits = self._read(text, prompt[len(text.tokens) :])
        else:
            text, logits = self._start(prompt, encoded)
        logits[self._never_first] = -np.inf
        for left in reversed(range(count)):
            logits[self._never] = -np.inf
            try:
                yield (token := pick(logits))
            except GeneratorExit:
                break
            if token in ends or not left:
                break
            logits = self._read(text, [token])
        if not self._encoder:
            self._idle.append(text)

    def _resumed(self, prompt: list[int]) -> _Text | None:
        """The last text, cut back to what it shares with the prompt. If nothing, its memory is reused."""
        try:
            text = self._idle.pop()
        except IndexError:
            return None
        pairs = zip(text.tokens, prompt[:-1], strict=False)  # the last token is needed for its logits
        shared = next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(text.tokens), len(prompt) - 1))
        if self._first is not self._later and (len(prompt) - shared) * _BATCHING_GAIN > len(prompt):
            return None
        if shared < len(text.tokens) and not text.stream.rewind(shared):
            return None
        del text.tokens[shared:]
        return text

    def _start(self, prompt: list[int], encoded: Tensors) -> tuple[_Text, Array]:
        first, later = self._first, self._later
        text = _Text([], Stream(later.program, later.feedback), {})
        if first is later:
            text.stream.state.update(self._empty)
            text.fixed = {name: encoded[name] for name in later.others}
            return text, self._read(text, prompt)
        given = first.inputs(prompt, 0) | self._empty | {name: encoded[name] for name in first.others}
        results = first.program.run(given)
        known = encoded | self._placed({name: results[source] for name, source in self._handed_on.items()})
        text.stream.state.update({name: known[name] for name in later.feedback if name in known})
        text.tokens, text.fixed = list(prompt), {name: known[name] for name in later.others}
        return text, to_numpy(results[first.logits])[0]

    def _read(self, text: _Text, new: Sequence[int]) -> Array:
        """Gives the logits of the token that follows."""
        step, tokens = self._later, [*text.tokens, *new]
        can_restart = self._first is step and step.piece > 1
        while (seen := len(text.tokens)) < len(tokens):
            piece, tables = tokens[seen : seen + step.piece], text.tables
            try:
                logits = self._advance(text, piece)
                if not (seen and can_restart) or text.tables == tables:
                    continue
            except InputError:  # some exports take several tokens only while their cache is empty
                if not (seen and can_restart and len(piece) > 1):
                    raise
            text.tokens, text.stream = [], Stream(step.program, step.feedback)
            text.stream.state.update(self._empty)
            logits = self._advance(text, tokens)
        return to_numpy(logits)[0]

    def _advance(self, text: _Text, piece: list[int]) -> Array:
        seen = len(text.tokens)
        try:
            results = text.stream(self._later.inputs(piece, seen) | text.fixed)
        except InputError as error:
            if self._context is not None or "out of range" not in str(error):
                raise
            total = seen + len(piece)  # the ids have been checked, which leaves the positions
            raise InputError(f"{total} tokens seem to be past the model's context: {error}") from None
        text.tokens += piece
        if names.TABLES in results:
            text.tables = results[names.TABLES].tolist()
        return results[self._later.logits]


def _ids(given: Any, what: str) -> list[int]:
    """From a list, an array or a tensor, which may be a batch of one as tokenizers give."""
    items = given.tolist() if hasattr(given, "tolist") else given
    items = list(items) if isinstance(items, Iterable) and not isinstance(items, str | bytes) else [items]
    if len(items) == 1 and isinstance(items[0], list):
        items = items[0]
    if wrong := [x for x in items if not isinstance(x, Integral)]:
        raise InputError(f"{what} must be one sequence of integer token ids, but holds {wrong[0]!r:.40}")
    return [int(x) for x in items]
