"""Rewrites `migraphx-driver`'s spellings of commands and options as ours."""

from __future__ import annotations

import json
import os
import re
from collections import deque
from collections.abc import Sequence

from graphkiln.errors import InputError
from graphkiln.support.foreign_formats import tensorflow_model

_COMMANDS = {
    "read": ["inspect", "--stage", "imported"],
    "params": ["inspect"],
    "time": ["perf", "--kernels", "0"],
}
_PRECISIONS = {
    "--fp16": "float16",
    "--bf16": "bfloat16",
    "--fp8": "float8",
    "--int8": "int8",
    "--int4-weights": "int4-weights",
}
_NEEDLESS = ("--onnx", "--tf", "--migraphx", "--enable-offload-copy")
_EXAMPLE_AXES = "[{min:1,max:8},3,224,224]"


def translate(arguments: Sequence[str]) -> list[str]:
    if not arguments or arguments[0] in ("vespa", "exec"):
        return list(arguments)
    result, rest = list(_COMMANDS.get(arguments[0], arguments[:1])), deque(arguments[1:])

    def take(pattern: str) -> list[str]:
        taken = []
        while rest and re.fullmatch(pattern, rest[0]) and not tensorflow_model(rest[0]):
            taken.append(rest.popleft())
        return taken

    while rest:
        word = rest.popleft()
        if word in ("--input-dim", "--dim-param") and rest and rest[0].startswith("@"):
            while rest and rest[0].startswith("@"):
                name, sizes = rest.popleft()[1:], take(r"[0-9]+")
                if word == "--dim-param" and not sizes and (ranges := take(r"\s*[{\[].*")):
                    size = _pinned_axes(word, name, f"[{ranges[0].strip('[] ')}]")
                    result += [] if size == "-1" else ["--dim", f"{name}={size}"]
                    continue
                if not sizes:
                    raise InputError(
                        f"{word} @{name} needs sizes after it; an axis left alone takes any size"
                    )
                result += ["--shape" if word == "--input-dim" else "--dim", f"{name}={','.join(sizes)}"]
        elif word == "--dyn-input-dim":
            if not (rest and rest[0].startswith("@")):
                raise InputError(f"{word} takes @NAME and then its axes, such as {_EXAMPLE_AXES}")
            while rest and rest[0].startswith("@"):
                name = rest.popleft()[1:]
                result += ["--shape", f"{name}={_pinned_axes(word, name, rest.popleft() if rest else '')}"]
        elif word == "--default-dyn-dim":
            take(r"\s*\{.*")
        elif word == "--disable-fast-math":
            result.append("--no-winograd")
        elif word in ("--fill0", "--fill1") and rest:
            for name in [rest.popleft(), *take(r"(?!-|hf://|.*\.(onnx|kiln)$).*")]:
                result += [word, name]
        elif word == "--cpu" and not (rest and _names_a_cpu(rest[0])):
            result += ["--target", "cpu"]
        elif word == "--exhaustive-tune":
            result.append("--tune")
        elif word in ("--ref", "--gpu"):
            result += ["--target", word[2:]]
        elif word in _PRECISIONS:
            result.append(_PRECISIONS[word] if result[0] == "quantize" else f"--quantize={_PRECISIONS[word]}")
        elif word not in _NEEDLESS:
            result.append(word)
    return result


def _pinned_axes(option: str, name: str, text: str) -> str:
    """From JSON whose keys need no quotes, to `--shape`'s form. An axis with a range stays open."""
    try:
        axes = json.loads(re.sub(r"([A-Za-z]+)\s*:", r'"\1":', text))
        ranges = [(x["min"], x["max"]) if isinstance(x, dict) else (x, x) for x in axes]
        return ",".join(f"{low if low == high else -1:d}" for low, high in ranges)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{option} @{name} takes axes such as {_EXAMPLE_AXES}, not {text!r}") from None


def _names_a_cpu(word: str) -> bool:
    """As opposed to the model or an option, which may follow `migraphx-driver`'s bare `--cpu`."""
    is_model = os.path.isfile(word) or tensorflow_model(word)
    return bool(re.fullmatch(r"\w[\w-]*(\.\d[\w-]*)?", word)) and not is_model
