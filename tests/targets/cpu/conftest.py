import pytest

from graphkiln.runtime.system import runnable_cpus


@pytest.fixture(params=[name for name in runnable_cpus() if name != "x86-64-v2"])
def cpu(request):
    """Runs a test once for each vector width that this machine has."""
    return request.param
