"""Name what is in a picture, with an ImageNet classifier such as ResNet-50.

pip install pillow
python examples/classify_picture.py resnet50.onnx cat.jpg --labels config.json
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import graphkiln

SIDE = 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def probabilities(program: graphkiln.Program, picture: Image.Image) -> np.ndarray:
    square = ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (SIDE, SIDE))
    pixels = (np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION
    (name,) = program.inputs
    logits = next(iter(program.run({name: pixels.transpose(2, 0, 1)[None]}).values()))[0]
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("picture")
    parser.add_argument("--labels", type=Path, help="a Hugging Face config.json, for its id2label")
    args = parser.parse_args()

    labels = json.loads(args.labels.read_bytes())["id2label"] if args.labels else {}
    scores = probabilities(graphkiln.compile(args.model), Image.open(args.picture))
    for index in np.argsort(-scores)[:5]:
        print(f"{scores[index]:6.1%}  {labels.get(str(index), f'class {index}')}")


if __name__ == "__main__":
    main()
