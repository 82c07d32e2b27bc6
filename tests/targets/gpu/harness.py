"""Holds the gpu target to the IR interpreter's results. Importing this skips a test file that cannot run."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from graphkiln.ir import run_graph
from graphkiln.runtime.options import Options
from graphkiln.targets import gpu
from tests.graphs import assert_close, module_of, normal, run

torch = pytest.importorskip("torch")
pytest.importorskip("triton")


def on_device(array):
    return torch.from_numpy(array).to("cuda" if torch.cuda.is_available() else "cpu")


def compiled(module, **options):
    code = gpu.build(module, Options("gpu", **options))
    assert not code.fallbacks
    return code


@dataclass
class Case:
    """As for `tests.graphs.agrees`."""

    build: object
    inputs: list
    sizes: list = field(default_factory=lambda: [{}])
    dtype: object = np.float32
    tolerance: float = 2e-5

    @property
    def module(self):
        return module_of(self.build, *self.inputs, dtype=self.dtype)

    def arrays(self, chosen):
        return [
            x
            if isinstance(x, np.ndarray)
            else normal(*(chosen.get(n, n) for n in x), dtype=self.dtype, seed=at)
            for at, x in enumerate(self.inputs)
        ]

    def check(self, code=None):
        module = self.module
        code = code or compiled(module)
        for arrays in map(self.arrays, self.sizes):
            for actual, expected in zip(run(code, *arrays), run_graph(module.graph, arrays), strict=True):
                assert_close(actual, expected, self.tolerance)
        return code
