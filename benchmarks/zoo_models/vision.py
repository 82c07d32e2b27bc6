"""Networks for pictures, and Whisper's encoder."""

from __future__ import annotations

from pathlib import Path

import torch
import transformers as hf
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from zoo_models.exporting import BATCH, export, mimic_training
from zoo_models.inputs import Feeds, image_cases, images, speech


def resnet50(path: Path, rng: Generator) -> list[Feeds]:
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    cases = image_cases(rng)
    export(model, path, cases[0], ["logits"], {"pixel_values": BATCH, "logits": BATCH}, opset=17)
    return cases


def mobilenet_v2(path: Path, rng: Generator) -> list[Feeds]:
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000))
    mimic_training(model, images(rng, 16, 224, 224))
    cases = image_cases(rng)
    export(model, path, cases[0], ["logits"], {"pixel_values": BATCH, "logits": BATCH}, opset=13)
    return cases


def vit(path: Path, rng: Generator) -> list[Feeds]:
    model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    cases = image_cases(rng)
    axes = {"pixel_values": BATCH}
    export(model, path, cases[1], ["logits"], axes, opset=20, dynamo=True, external_data=True)
    return cases


def whisper_encoder(path: Path, rng: Generator) -> list[Feeds]:
    model = hf.WhisperModel.from_pretrained("openai/whisper-tiny").get_encoder()
    extractor = hf.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    clips = [[speech(rng, 16000 * length) for length in seconds] for seconds in ([11], [30, 2, 7], [5, 17])]
    cases = [dict(extractor(batch, sampling_rate=16000, return_tensors="np")) for batch in clips]
    export(model, path, cases[1], ["last_hidden_state"], {"input_features": BATCH}, opset=18, dynamo=True)
    return cases


def conv_block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down1, self.down2, self.middle, self.up2, self.up1 = (
            nn.Sequential(conv_block(inputs, outputs), conv_block(outputs, outputs))
            for inputs, outputs in ((3, 32), (32, 64), (64, 128), (128, 64), (96, 32))
        )
        self.grow = nn.ConvTranspose2d(128, 64, 4, stride=2, padding=1)
        self.head = nn.Conv2d(32, 4, 1)

    def forward(self, image: Tensor) -> Tensor:
        full = self.down1(image)
        half = self.down2(functional.max_pool2d(full, 2))
        x = self.middle(functional.max_pool2d(half, 2))
        x = self.up2(torch.cat([self.grow(x), half], 1))
        x = functional.interpolate(x, size=full.shape[2:], mode="bilinear")
        return self.head(self.up1(torch.cat([x, full], 1)))


def unet(path: Path, rng: Generator) -> list[Feeds]:
    cases = [{"image": images(rng, *shape)} for shape in ((1, 128, 128), (3, 68, 100), (1, 36, 21))]
    model = UNet()
    mimic_training(model)
    axes = {0: "batch", 2: "height", 3: "width"}
    export(model, path, cases[0], ["logits"], {"image": axes, "logits": axes}, opset=17)
    return cases
