"""Checks the gpu target's answers against `ref`, then races it against torch and ONNX Runtime.

It needs torch, Triton and onnx, and no network. With no GPU, `TRITON_INTERPRET=1 python benchmarks/gpu.py
--tiny` checks the answers of small versions of the models, and times nothing.
"""

import argparse
import io
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import graphkiln

TOTAL_SECONDS = 540
ROUNDS, CALLS = 8, 20
TOLERANCES = {"float32": 1e-3, "float16": 2e-2}  # as a share of an output's largest magnitude
TORCH_RIVALS = ("torch eager", "torch.compile")
BINS, SAMPLES = 7, 2


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first, second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.skip = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return torch.relu(self.body(x) + self.skip(x))


def resnet(tiny):
    widths, batch, side = ((8, 16), 1, 16) if tiny else ((64, 64, 128, 128, 256, 256, 512, 512), 8, 224)
    pairs = zip((widths[0], *widths), widths, strict=False)
    stem = convolution(3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)
    return nn.Sequential(*stem, *(Residual(a, b, b // a) for a, b in pairs), *head), [
        torch.randn(batch, 3, side, side)
    ]


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.project, self.merge = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x, mask=None, past=None):
        q, k, v = (
            y.reshape(*x.shape[:2], self.heads, -1).transpose(1, 2) for y in self.project(x).chunk(3, -1)
        )
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(x.shape)
        x = self.first_norm(x + self.merge(mixed))
        return self.second_norm(x + self.feed(x)), k, v


class Transformer(nn.Module):
    def __init__(self, tiny):
        super().__init__()
        self.vocabulary, self.width, self.heads, depth = (50, 32, 2, 1) if tiny else (30000, 768, 12, 6)
        self.words, self.places = nn.Embedding(self.vocabulary, self.width), nn.Embedding(512, self.width)
        self.layers = nn.ModuleList(Layer(self.width, self.heads) for _ in range(depth))


class Encoder(Transformer):
    def forward(self, ids, mask):
        x, bias = self.words(ids) + self.places.weight[: ids.shape[1]], (mask[:, None, None] - 1) * 1e4
        for layer in self.layers:
            x = layer(x, bias)[0]
        return x


class Decoder(Transformer):
    def forward(self, ids, *cache):
        x, grown = self.words(ids) + self.places.weight[cache[0].shape[2]], []
        for number, layer in enumerate(self.layers):
            x, *pair = layer(x, past=cache[2 * number : 2 * number + 2])
            grown += pair
        return functional.linear(x, self.words.weight), *grown


def bert(tiny):
    model, (batch, tokens) = Encoder(tiny), (2, 8) if tiny else (8, 128)
    mask = torch.arange(tokens) < torch.randint(tokens // 2, tokens, (batch, 1))
    return model, [torch.randint(model.vocabulary, (batch, tokens)), mask.float()]


def decoder_step(tiny):
    model = Decoder(tiny)
    shape = 1, model.heads, 5 if tiny else 128, model.width // model.heads
    return model, [
        torch.randint(model.vocabulary, (1, 1)),
        *(torch.randn(shape) for _ in 2 * [*model.layers]),
    ]


def gru(tiny):
    width, steps, batch = (8, 3, 2) if tiny else (128, 64, 8)
    return nn.GRU(width, width, 2, bidirectional=True), [torch.randn(steps, batch, width)]


class AlignRegions(torch.autograd.Function):
    """ONNX's RoiAlign, for boxes inside one image. torch has none, so it samples a grid."""

    @staticmethod
    def forward(context, x, boxes):
        return align_regions(x, boxes)

    @staticmethod
    def symbolic(g, x, boxes):
        images = g.op("Constant", value_t=torch.zeros(boxes.type().sizes()[0], dtype=torch.int64))
        sizes = {"output_height_i": BINS, "output_width_i": BINS, "sampling_ratio_i": SAMPLES}
        return g.op("RoiAlign", x, boxes, images, **sizes)


def align_regions(x, boxes):
    side = BINS * SAMPLES
    shares = (torch.arange(side, device=x.device, dtype=x.dtype)[:, None] + 0.5) / side
    across, down = (
        (boxes[:, None, :2] + shares * (boxes[:, None, 2:] - boxes[:, None, :2])) / x.shape[-1]
    ).unbind(-1)
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), -1) * 2 - 1
    samples = functional.grid_sample(
        x, grid.reshape(1, -1, side, 2), padding_mode="border", align_corners=False
    )
    return functional.avg_pool2d(samples.reshape(x.shape[1], -1, side, side).transpose(0, 1), SAMPLES)


class RegionHead(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        hidden = nn.Linear(channels * BINS**2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.classify = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 91))

    def forward(self, x, boxes):
        align = AlignRegions.apply if torch.onnx.is_in_onnx_export() else align_regions
        return self.classify(align(x, boxes))


def roi_head(tiny):
    channels, width, side, count = (4, 16, 12, 3) if tiny else (256, 1024, 64, 300)
    corners = torch.rand(count, 2) * side / 2
    boxes = torch.cat([corners, corners + torch.rand(count, 2) * side / 2], 1)
    return RegionHead(channels, width), [torch.randn(1, channels, side, side), boxes]


MODELS = {make.__name__: make for make in (resnet, bert, decoder_step, gru, roi_head)}


def can_time():
    return torch.cuda.is_available()


def finished_at():
    """The time, once the GPU has done all its work."""
    torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(run):
    """The median of some rounds of calls, the first aside."""
    rounds = []
    for _ in range(ROUNDS):
        start = finished_at()
        for _ in range(CALLS):
            run()
        rounds.append((finished_at() - start) * 1000 / CALLS)
    return statistics.median(rounds[1:])


def onnxruntime_runner(exported, arrays):
    """With its inputs and outputs on the GPU, as the others' are. None if it has no CUDA provider."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return None
    session = onnxruntime.InferenceSession(exported, providers=[("CUDAExecutionProvider", {"use_tf32": 0})])
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for name, x in arrays.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    return lambda: (session.run_with_iobinding(binding), values)


@torch.no_grad()
def race(name, dtype, tiny, tune, pipe):
    """Sends each figure as soon as it is known, since the time may run out."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    device, element = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, dtype)
    model, inputs = MODELS[name](tiny)
    model = model.eval().to(device, element)
    inputs = tuple(x.to(device, element if x.is_floating_point() else x.dtype) for x in inputs)
    feeds, file = {f"x{number}": x for number, x in enumerate(inputs)}, io.BytesIO()
    torch.onnx.export(model, inputs, file, input_names=list(feeds), opset_version=17, dynamo=False)
    exported, arrays = file.getvalue(), {key: x.cpu().numpy() for key, x in feeds.items()}

    expected = graphkiln.compile(exported, target="ref").run(arrays)
    program, errors = graphkiln.compile(exported, target="gpu", tune=tune), []
    for _ in range(3):  # launched one by one, captured, and replayed
        for key, result in program.run(feeds).items():
            want = expected[key].astype(np.float64)
            errors.append(np.abs(result.cpu().numpy() - want).max() / np.abs(want).max())
    pipe.send(("error", np.max(errors)))
    if not can_time():
        return
    pipe.send(("graphkiln", milliseconds(lambda: program.run(feeds))))
    pipe.send(("torch eager", milliseconds(lambda: model(*inputs))))
    compiled = torch.compile(model, mode="reduce-overhead")
    pipe.send(("torch.compile", milliseconds(lambda: compiled(*inputs))))
    if find_spec("onnxruntime") and (run := onnxruntime_runner(exported, arrays)):
        pipe.send(("onnxruntime", milliseconds(run)))


def race_apart(name, dtype, tiny, tune, seconds):
    """In a process of its own, so that a crash or a slow compiler costs one row."""
    context, figures = multiprocessing.get_context("spawn"), {}
    reader, writer = context.Pipe(duplex=False)
    process, end = (
        context.Process(target=race, args=(name, dtype, tiny, tune, writer)),
        time.monotonic() + seconds,
    )
    process.start()
    writer.close()
    with suppress(EOFError):
        while reader.poll(max(end - time.monotonic(), 0)):
            figures.update([reader.recv()])
    process.kill()
    process.join()
    return figures


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--tiny", action="store_true", help="small models, for the interpreter")
    parser.add_argument("--tune", action="store_true", help="time graphkiln's tilings first")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="for all the races together")
    arguments = parser.parse_args(words)
    if not (torch.cuda.is_available() or arguments.tiny):
        parser.error("torch finds no GPU")
    print(
        torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU", "- torch", torch.__version__
    )

    races = [(name, dtype) for name in arguments.models for dtype in arguments.dtypes]
    end, speedups, wrong = time.monotonic() + arguments.seconds, [], 0
    for done, (name, dtype) in enumerate(races):
        share = min(1.5 / (len(races) - done), 1)  # those that end early leave time to the rest
        figures = race_apart(name, dtype, arguments.tiny, arguments.tune, (end - time.monotonic()) * share)
        error = figures.pop("error", np.nan)
        wrong += not error <= TOLERANCES[dtype]
        cells = [f"error {error:.1e}" + ("" if error <= TOLERANCES[dtype] else " WRONG OR MISSING")]
        cells += [f"{runner} {figure:.3f} ms" for runner, figure in figures.items()]
        if all(rival in figures for rival in TORCH_RIVALS):
            speedups.append(min(figures[rival] for rival in TORCH_RIVALS) / figures["graphkiln"])
            cells.append(f"{speedups[-1]:.2f}x")
        print(f"{name:13}{dtype:9}" + ", ".join(cells), flush=True)
    print(f"{len(races) - wrong} of {len(races)} answers are right")
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"{mean:.2f}x the faster of torch's two, as a geometric mean of {len(speedups)} finished races")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
