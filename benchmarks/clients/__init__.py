"""Libraries that import ONNX Runtime, each run unchanged on it and under `graphkiln exec`.

prepare.py   fetches and exports their models, once
jobs.py      what each library is asked to do
worker.py    a process that holds one job on one engine
race.py      times them
"""

import os
from pathlib import Path

MODELS = Path.home() / ".cache/graphkiln-clients"

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
