"""Libraries that import ONNX Runtime, each run unchanged on it and under `graphkiln exec`.

prepare.py   fetches and exports their models, once
jobs.py      what each library is asked to do
worker.py    a process that holds one job on one engine
race.py      times them
"""

from pathlib import Path

import benchmarks.peers  # noqa: F401 (it turns telemetry off)

MODELS = Path.home() / ".cache/graphkiln-clients"
