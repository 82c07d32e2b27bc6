"""Fetches a model from the Hugging Face hub."""

import os
import re

from graphkiln.errors import ModelError
from graphkiln.support.extras import require


def download(address: str) -> str:
    """External data is by convention in files whose names start with the model's."""
    if not (parts := re.fullmatch(r"hf://([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", address)):
        raise ModelError(f"a hub address is hf://owner/repo/file.onnx, not {address}")
    hub = require("huggingface_hub", "an hf:// address", "graphkiln[hub]")
    repository, revision, file = parts.groups()
    try:
        patterns = [file, f"{file}[._]data*"]
        path = f"{hub.snapshot_download(repository, revision=revision, allow_patterns=patterns)}/{file}"
    except Exception as error:  # the client raises its HTTP library's errors too
        raise ModelError(f"cannot download {address}: {error}") from None
    if not os.path.isfile(path):
        raise ModelError(f"cannot download {address}: {repository} has no file {file}")
    return path
