"""Rewrites `migraphx-driver`'s spellings of commands and options as ours."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Sequence

from graphkiln.errors import InputError

_COMMANDS = {
    "read": ["inspect", "--stage", "imported"],
    "params": ["inspect"],
    "time": ["perf", "--kernels", "0"],
}
_PRECISIONS = {"--fp16": "float16", "--bf16": "bfloat16", "--int8": "int8", "--int4-weights": "int4-weights"}


def translate(arguments: Sequence[str]) -> list[str]:
    if not arguments or arguments[0] == "vespa":
        return list(arguments)
    result, rest = list(_COMMANDS.get(arguments[0], arguments[:1])), deque(arguments[1:])

    def take(pattern: str) -> list[str]:
        taken = []
        while rest and re.fullmatch(pattern, rest[0]):
            taken.append(rest.popleft())
        return taken

    while rest:
        word = rest.popleft()
        if word in ("--input-dim", "--dim-param") and rest and rest[0].startswith("@"):
            while rest and rest[0].startswith("@"):
                name, sizes = rest.popleft()[1:], take(r"[0-9]+")
                if not sizes:
                    raise InputError(
                        f"{word} @{name} needs sizes after it; an axis left alone takes any size"
                    )
                result += ["--shape" if word == "--input-dim" else "--dim", f"{name}={','.join(sizes)}"]
        elif word in ("--fill0", "--fill1") and rest:
            for name in [rest.popleft(), *take(r"(?!-|hf://|.*\.(onnx|kiln)$).*")]:
                result += [word, name]
        elif word == "--cpu" and not (rest and _names_a_cpu(rest[0])):
            result += ["--target", "cpu"]
        elif word in ("--ref", "--gpu"):
            result += ["--target", word[2:]]
        elif word in _PRECISIONS:
            result.append(_PRECISIONS[word] if result[0] == "quantize" else f"--quantize={_PRECISIONS[word]}")
        elif word != "--onnx":
            result.append(word)
    return result


def _names_a_cpu(word: str) -> bool:
    """As opposed to the model or an option, which may follow `migraphx-driver`'s bare `--cpu`."""
    return bool(re.fullmatch(r"\w[\w-]*(\.\d[\w-]*)?", word)) and not os.path.isfile(word)
