"""Finds a language model's files and settings, in the folders that optimum and onnxruntime-genai write."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from graphkiln.errors import ModelError

_DECODER_FILES = ("decoder_model_merged.onnx", "decoder_model.onnx", "model.onnx")
_CONTEXT_NAMES = (
    "context_length",
    "max_target_positions",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
)


class Folder:
    """`model` is a folder, or a decoder's file in one."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ModelError(f"a decoder is given by its file or folder, not as a {type(model).__name__}")
        path = Path(os.fsdecode(model))
        if not os.path.exists(path):
            raise ModelError(f"there is no file or folder {path}")
        self.root = path if path.is_dir() else path.absolute().parent
        if self.root.name == "onnx" and not (self.root / "config.json").exists():
            self.root = self.root.parent
        genai, config = _section(self.json("genai_config.json"), "model"), self.json("config.json")
        self._decoder, self._encoder = (_section(genai, part) for part in ("decoder", "encoder"))
        self._settings = [self.json("generation_config.json"), genai, config, _section(config, "text_config")]

        file = self._decoder_file(path) if path.is_dir() else path
        # Some exports have one decoder for the prompt, and another that takes the cache.
        parts = re.fullmatch(r"decoder(?:_with_past)?_model(?:_merged)?(.*)", file.name)
        self._ending = parts[1] if parts else ".onnx"
        pair = [file.with_name(f"decoder{kind}_model{self._ending}") for kind in ("", "_with_past")]
        self.first, self.later = pair if file in pair and all(map(Path.exists, pair)) else (file, file)

    def _decoder_file(self, path: Path) -> Path:
        if name := self._decoder.get("filename"):
            return self.root / str(name)
        places = path, path / "onnx"
        known = [file for name in _DECODER_FILES for place in places if (file := place / name).exists()]
        others = sorted(file for place in places for file in place.glob("*.onnx"))
        if not known and len(others) != 1:
            choice = f": name one of {', '.join(x.name for x in others)}" if others else ""
            raise ModelError(f"{path} has no decoder under a usual name, such as model.onnx{choice}")
        return (known or others)[0]

    @property
    def encoder(self) -> Path | None:
        names = self._encoder.get("filename"), f"encoder_model{self._ending}", "encoder_model.onnx"
        return next(
            (file for name in names if name and (file := self.first.parent / str(name)).exists()), None
        )

    @property
    def reads_sound(self) -> bool:
        return bool(self.integers("num_mel_bins")) or "audio_features" in _section(self._encoder, "inputs")

    @property
    def context(self) -> int | None:
        """The most tokens that the decoder can read, if that is stated."""
        if self.integers("relative_attention_num_buckets"):
            return None  # its positions are relative, and `n_positions` is only how it was trained
        return next((found[0] for name in _CONTEXT_NAMES if (found := self.integers(name))), None)

    @property
    def window_rows(self) -> int | None:
        """The size of a cache that holds only a sliding window."""
        window = _section(self._decoder, "sliding_window")
        size, slack = window.get("window_size"), window.get("cache_slack", 0)
        return size + slack if isinstance(size, int) and isinstance(slack, int) else None

    def integers(self, name: str) -> list[int]:
        """A setting that is an integer or a list of them, from the first file that has it."""
        value: Any = next((x[name] for x in self._settings if x.get(name) is not None), [])
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(x, int) for x in values):
            raise ModelError(f"{name} in the settings in {self.root} must be integers, not {value!r:.80}")
        return values

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            contents = json.loads((self.root / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"cannot read {self.root / name}: {error}") from None
        if not isinstance(contents, dict):
            raise ModelError(f"{self.root / name} must hold a JSON object")
        return contents


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := settings.get(name), dict) else {}
