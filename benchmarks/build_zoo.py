#!/usr/bin/env python3
"""Build the model zoo: real exports as case folders (see casefiles.py). Needs zoo-requirements.txt.

case_0 is the shape to benchmark; the other cases vary the dynamic axes. Expected outputs come from
ONNX Runtime with graph optimisations off. Delete a model's folder to have it built again.
"""

import sys
from functools import partial

from zoo_models import detection, small, text, vision
from zoo_models.building import main

MODELS = {
    "resnet50": vision.resnet50,
    "mobilenet_v2": vision.mobilenet_v2,
    "minilm": partial(text.minilm, file="model", shapes=[(1, 128), (3, 17), (2, 61)]),
    "minilm_short": partial(text.minilm, file="model", shapes=[(1, 16), (5, 11), (1, 3)]),
    "minilm_batch": partial(text.minilm, file="model", shapes=[(32, 64), (7, 33)]),
    "minilm_int8": text.minilm_int8,
    "vit": vision.vit,
    "gpt2_decode": text.gpt2_decode,
    "whisper_encoder": vision.whisper_encoder,
    "gru_tagger": small.gru_tagger,
    "lstm_stream": small.lstm_stream,
    "roi_head": detection.roi_head,
    "unet": vision.unet,
    "ranker_mlp": partial(small.ranker, batches=[1, 3, 17]),
    "ranker_batch": partial(small.ranker, batches=[1000, 37, 1023]),
}


if __name__ == "__main__":
    sys.exit(main(MODELS, "~/.cache/graphkiln-zoo", __doc__))
