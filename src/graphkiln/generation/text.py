"""From text to token ids and back, with the tokenizer and the chat template in a model's folder."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from typing import NoReturn

from graphkiln.errors import ModelError
from graphkiln.generation.folders import Folder
from graphkiln.support.extras import require

_EXTRA = "graphkiln[text]"
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what a character decodes to until all its bytes have come


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        tokenizers, path = require("tokenizers", "generating text", _EXTRA), folder.root / "tokenizer.json"
        self._folder = folder
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower class
            raise ModelError(f"cannot read {path}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def encode_chat(self, text: str) -> list[int]:
        """As a user's turn, if the folder has a chat template."""
        settings, file = self._folder.json("tokenizer_config.json"), self._folder.root / "chat_template.jinja"
        template = file.read_text("utf-8-sig", "replace") if file.exists() else settings.get("chat_template")
        if not template:
            return self.encode(text)
        sandbox = require("jinja2.sandbox", "a chat template", _EXTRA)
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        environment.filters["tojson"] = lambda value, **form: json.dumps(
            value, **{"ensure_ascii": False} | form
        )
        try:
            if isinstance(template, list):
                template = {x["name"]: x["template"] for x in template}["default"]
            marks = {
                name: x["content"] if isinstance(x, dict) else x
                for name, x in settings.items()
                if name.endswith("_token") and x
            }
            turns = [{"role": "user", "content": text}]
            chat = environment.from_string(template).render(marks, messages=turns, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and may raise anything
            raise ModelError(f"the chat template in {self._folder.root} fails: {error}") from None
        return self._tokenizer.encode(chat, add_special_tokens=False).ids

    def pieces(self, tokens: Iterable[int], before: Iterable[int] = ()) -> Iterator[str]:
        """The text as it comes. A token's spelling depends on its neighbour, which `before` ends with."""
        window = [*before][-1:]
        done, shown = len(window), len(self._tokenizer.decode(window))
        for token in tokens:
            window.append(token)
            text = self._tokenizer.decode(window)
            if len(text) > shown and not text.endswith(_UNFINISHED):
                yield text[shown:]
                del window[:done]
                done, shown = len(window), len(self._tokenizer.decode(window))
        yield self._tokenizer.decode(window)[shown:]


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
