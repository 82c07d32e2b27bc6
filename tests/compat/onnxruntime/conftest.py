import pytest

import graphkiln.compat.onnxruntime as ours


@pytest.fixture
def theirs(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    return pytest.importorskip("onnxruntime")


@pytest.fixture(params=["adapter", "original"])
def ort(request):
    """A test that takes it shows that the two packages do the same."""
    return ours if request.param == "adapter" else request.getfixturevalue("theirs")
