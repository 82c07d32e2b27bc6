import pytest


@pytest.fixture
def cuda(monkeypatch):
    from tests.targets.gpu.stand_in import stand_in

    return stand_in(monkeypatch)


@pytest.fixture
def large_gpu(monkeypatch):
    """The interpreter then shares out work as it would be for 20 processors."""
    from graphkiln.targets.gpu import device

    monkeypatch.setattr(device, "INTERPRETER", device.INTERPRETER._replace(processors=20))
