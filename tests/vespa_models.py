"""Runs ranking expressions, writes application packages, and round-trips models through an export."""

import re
import warnings

import numpy as np

from graphkiln import vespa
from graphkiln.frontends.vespa.language.types import Type
from tests.onnx_models import onnxruntime_outputs


def evaluate(expression, target="ref", batch=(), **features):
    """Each feature is a number, or a type and its cells."""
    typed = {name: x if isinstance(x, tuple) else ("double", x) for name, x in features.items()}
    program = vespa.compile(
        expression, {name: type for name, (type, _) in typed.items()}, batch=batch, target=target
    )
    arrays = {name: np.asarray(x).astype(Type.parse(type).dtype.numpy) for name, (type, x) in typed.items()}
    return program.run(arrays)["value"]


def application(folder, files):
    """Writes the files, which are text or bytes by relative path, and gives the path of the first."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / next(iter(files))


def export(model, folder, *arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        return vespa.export(model, folder, *arguments, **options)


def round_trip(folder, model, feeds, expected=None, *, target="ref", tolerance=1e-4):
    """Compares the loaded export with `expected`, or with ONNX Runtime, and gives the profile's text."""
    result = export(model, folder, {name: x.shape for name, x in feeds.items()}, check=False, overwrite=True)
    program = vespa.load(result.profile, list(result.outputs.values()), target=target)
    features = {feature: feeds[name] for name, feature in result.inputs.items()}
    outputs = program.run({name: features[name].astype(spec.dtype) for name, spec in program.inputs.items()})
    expected = onnxruntime_outputs(model, feeds) if expected is None else expected
    for got, want in zip(outputs.values(), expected, strict=True):
        assert got.shape == np.shape(want)
        np.testing.assert_allclose(got, np.asarray(want, np.float64), tolerance, tolerance)
    text = result.profile.read_text()
    assert not re.search(r"\b(abs|round|sign|square)\(", text), "Vespa's C++ evaluator lacks this function"
    return text
